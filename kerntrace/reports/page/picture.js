// One block's warps as a timeline. picture.py explains the numbers.

// Ranges are cool and waits are warm, as in `kerntrace plot`.
const COLOURS = {
  range: ["#4477aa", "#44aa99", "#88ccee", "#332288", "#117733", "#999933", "#9977cc"],
  wait: ["#cc3311", "#ee7733", "#ddaa33", "#882255", "#ee99aa"],
  warp: ["var(--lifetime)"],
  loss: ["var(--ink)"],
};
const OTHERS = "#888888",
  MOST_ZOOM_STEPS = 7,
  TICK_PIXELS = 90;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// The names with the most time get their kind's colours.
function chooseColours({ styles, bars }) {
  const key = ({ kind, name }) => `${kind} ${name}`,
    totals = new Map();
  for (const [, style, start, end] of bars) {
    const total = totals.get(key(styles[style])) ?? { ...styles[style], ns: 0 };
    total.ns += end - start;
    totals.set(key(total), total);
  }
  const ranked = [...totals.values()].sort((a, b) => b.ns - a.ns),
    legend = [];
  for (const [kind, colours] of Object.entries(COLOURS)) {
    const own = ranked.filter((each) => each.kind === kind).slice(0, colours.length);
    own.forEach((each, rank) => legend.push(withProperties(each, { colour: colours[rank] })));
  }
  if (legend.length < ranked.length) legend.push({ name: "others", colour: OTHERS });
  return { legend, colourOf: (style) => totals.get(key(style)).colour ?? OTHERS };
}

function ticks(start, end, most) {
  const rough = Math.max((end - start) / Math.max(most, 2), 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  const [scale, unit] = [
    [1e9, "s"],
    [1e6, "ms"],
    [1e3, "µs"],
    [1, "ns"],
  ].find(([each]) => end >= each || each === 1);
  const made = [];
  for (let ns = Math.ceil(start / step) * step; ns < end - step / 2; ns += step) {
    const tick = element("span", `${Number((ns / scale).toPrecision(12))} ${unit}`);
    tick.style.left = `${(100 * (ns - start)) / (end - start)}%`;
    made.push(tick);
  }
  return made;
}

// `showLine(file, line)` is what a click on a bar leads to. The axis spans `leastNs` or more.
function drawPicture(picture, showLine, leastNs) {
  const { warps, styles, bars, start_ns: from } = picture;
  const until = Math.max(picture.end_ns, from + leastNs, from + 1);
  const { legend, colourOf } = chooseColours(picture);
  const share = (ns) =>
    (100 * (Math.min(Math.max(ns, from), picture.end_ns) - from)) / (until - from);
  const hint = "Time since the launch began. Point at a bar to read it; click it for its line.";
  const readout = element("p.remark.readout", hint),
    axis = element("div.axis");
  const pitch = warps.length > 16 ? 14 : 22;
  const canvas = shape("svg", { height: pitch * warps.length, role: "img" });
  canvas.ariaLabel = picture.title;

  for (const [row, number, start, end, isGuessed] of bars) {
    const style = styles[number],
      height = pitch * (style.kind === "wait" ? 0.45 : 0.86);
    const bar = shape("rect", {
      x: `${share(start)}%`,
      width: `${Math.max(share(end) - share(start), 0.001)}%`,
      y: (row + 0.5) * pitch - height / 2,
      height,
      class: isGuessed ? "guessed" : style.kind,
    });
    bar.style.color = colourOf(style);
    bar.onpointerenter = () => {
      const doubt = isGuessed ? ", with no begin or no end recorded" : "";
      const what = style.kind === "warp" ? "" : `, ${style.name}`;
      readout.textContent = `${warps[row]}${what}: ${time(end - start)} from ${time(start)}${doubt}`;
    };
    bar.onclick = (event) => event.pointerType !== "touch" && showLine(style.file, style.line);
    canvas.append(bar);
  }

  const sheet = element("div", canvas, axis),
    frame = element("div.scrolls", sheet);
  new ResizeObserver(() =>
    axis.replaceChildren(...ticks(from, until, sheet.clientWidth / TICK_PIXELS)),
  ).observe(sheet);
  const zoom = withProperties(element("input"), { type: "range", max: MOST_ZOOM_STEPS, value: 0 });
  zoom.oninput = () => {
    const centre = (frame.scrollLeft + frame.clientWidth / 2) / sheet.clientWidth;
    sheet.style.width = `${100 * 2 ** zoom.value}%`;
    frame.scrollLeft = centre * sheet.clientWidth - frame.clientWidth / 2;
  };

  const labels = element(
    "div.warps",
    warps.map((each) => element("div", each)),
  );
  labels.style.lineHeight = `${pitch}px`;
  const keys = legend.map(({ name, colour }) => {
    const swatch = element("i");
    swatch.style.background = colour;
    return element("span", swatch, name);
  });
  return [
    element("p.caption", element("span", picture.title), element("label", "Zoom", zoom)),
    element("div.picture", labels, frame),
    element("p.legend", keys),
    readout,
    bars.some((bar) => bar[4]) && remark("Pale and dashed: no begin or no end was recorded."),
    picture.notes.map(remark),
  ];
}
