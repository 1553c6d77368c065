// Elements, numbers and tables. Strings only ever become text nodes, never markup.
"use strict";

const { version, recordings } = JSON.parse(document.getElementById("data").textContent);
const isPair = recordings.length > 1;

// `spec` is a tag and its classes, as in "td.number". Children may be nested lists, or falsy.
function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(Infinity)) if (child) made.append(child);
  return made;
}

const withProperties = (made, properties) => Object.assign(made, properties);
const button = (text, onclick, look = "") =>
  withProperties(element(`button.${look}`, text), { type: "button", onclick });
const section = (title, ...children) => element("section", element("h3", title), children);

// Backticks in kerntrace's sentences mark commands.
const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", part) : part));
const remark = (text) => text && element("p.remark", prose(text));
const note = (text) => element("p.note", prose(`Note: ${text}.`));

const count = new Intl.NumberFormat("en-US").format;
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const atLeast = (isBound) => (isBound ? "≥ " : "");

function time(ns) {
  for (const unit of ["ns", "µs", "ms"]) {
    if (Math.abs(ns) < 999.5) return `${Number(ns.toPrecision(3))} ${unit}`;
    ns /= 1000;
  }
  return `${ns < 999.5 ? Number(ns.toPrecision(3)) : ns.toFixed(0)} s`;
}

function shareBar(share, look = "") {
  const fill = element(`i.${look}`);
  fill.style.width = `${100 * Math.min(share, 1)}%`;
  return element("span.share", element("span.track", fill), percent(share));
}

const ROWS_AT_ONCE = 25;

// A column has a `title`, the `value` of a row to sort by, and optionally how to `show` that and
// a `look`. Rows with no value come last either way.
function sortableTable(columns, rows) {
  let sortedBy = null,
    isRising = false,
    shown = ROWS_AT_ONCE,
    fits = () => true;
  const body = element("tbody"),
    footer = element("p.remark");
  const headers = columns.map((column) =>
    element(
      `th.${column.look ?? "number"}`,
      button(column.title, () => sortBy(column)),
    ),
  );

  function sortBy(column) {
    isRising = sortedBy === column ? !isRising : Boolean(column.look?.includes("words"));
    sortedBy = column;
    headers.forEach((header, index) => {
      header.ariaSort = columns[index] === column ? (isRising ? "ascending" : "descending") : null;
    });
    draw();
  }

  function compare(first, second) {
    const [a, b] = [first, second].map(sortedBy.value);
    if (a == null || b == null) return (a == null) - (b == null);
    return (isRising ? 1 : -1) * (a < b ? -1 : a > b ? 1 : 0);
  }

  function cell(column, row) {
    const value = column.value(row),
      show = column.show ?? String;
    return element(`td.${column.look ?? "number"}`, value != null && show(value, row));
  }

  function draw() {
    const fitting = rows.filter(fits);
    if (sortedBy) fitting.sort(compare);
    const drawn = fitting.slice(0, shown);
    body.replaceChildren(
      ...drawn.map((row) =>
        element(
          "tr",
          columns.map((c) => cell(c, row)),
        ),
      ),
    );
    footer.replaceChildren();
    if (drawn.length < rows.length) {
      footer.append(`Showing ${count(drawn.length)} of ${counted(rows.length, "row")}. `);
    }
    if (drawn.length < fitting.length) {
      footer.append(button(`Show all ${count(fitting.length)}`, showAll, "link"));
    }
  }

  function showAll() {
    shown = Infinity;
    draw();
  }

  draw();
  const table = element("table", element("thead", element("tr", headers)), body);
  return withProperties(element("div", element("div.scrolls", table), footer), {
    filter(test) {
      [fits, shown] = [test, ROWS_AT_ONCE];
      draw();
    },
  });
}
