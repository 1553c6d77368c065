// The table of GPU time. An entry has `sides`: its row in each recording, where it has one.

const LETTERS = ["A", "B"];

function joinRankings() {
  const entries = new Map();
  recordings.forEach((recording, side) => {
    for (const row of recording.gpu_time) {
      const key = `${row.kind} ${row.name}`;
      if (!entries.has(key)) entries.set(key, { ...row, sides: recordings.map(() => null) });
      entries.get(key).sides[side] = row;
    }
  });
  const ns = ({ kind, sides }) =>
    kind === "idle" ? -1 : Math.max(...sides.map((row) => row?.total_ns ?? 0));
  return [...entries.values()]
    .sort((a, b) => ns(b) - ns(a))
    .map((entry, index) => ({ ...entry, address: `#${index + 1}` }));
}

const entryLink = (entry) =>
  withProperties(element("a", entry.label), { href: entry.address, title: entry.name });

function sideColumn(title, side, name, show, look) {
  const isBlank = (entry) => entry.kind === "idle" && name !== "total_ns";
  const value = (entry) => (isBlank(entry) ? null : entry.sides[side]?.[name]);
  return { title, value, show: (each, entry) => show(each, entry.sides[side]), look };
}

const boundTime = (ns, row) => atLeast(row.is_lower_bound) + time(ns);
const boundCount = (number, row) => atLeast(row.is_lower_bound) + count(number);

function ownColumns(entries) {
  // Rounded down, so that 100% means all.
  const seen = (share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.floor(100 * share)}%`);
  const hasWarps = recordings[0].kernels.length > 0;
  const wait = (entry) =>
    entry.closed_library ? `(${entry.closed_library}, only timed)` : entry.largest_wait || null;
  return [
    sideColumn("Share", 0, "share", (share) => shareBar(share)),
    sideColumn("Total", 0, "total_ns", boundTime),
    sideColumn("Launches", 0, "launches", boundCount),
    sideColumn("Mean", 0, "mean_ns", time),
    hasWarps && {
      title: "Seen inside",
      value: ({ seen, builds }) => seen ?? (builds.length ? -1 : null),
      show: (share) => (share < 0 ? "unknown" : seen(share)),
    },
    entries.some(wait) && { title: "Largest wait", value: wait, look: "words" },
  ].filter(Boolean);
}

function pairedColumns() {
  const both = (title, name, show) =>
    LETTERS.map((letter, side) => sideColumn(`${title} ${letter}`, side, name, show));
  const change = ({ sides: [a, b] }) =>
    a?.total_ns && b && !a.is_lower_bound && !b.is_lower_bound ? b.total_ns / a.total_ns - 1 : null;
  return [
    ...both("Total", "total_ns", boundTime),
    { title: "Change", value: change, show: (share) => (share > 0 ? "+" : "") + percent(share) },
    ...both("Launches", "launches", boundCount),
    ...both("Mean", "mean_ns", time),
  ];
}

const sum = (rows, name) => rows.reduce((total, row) => total + row[name], 0);

// The idle time ranks last, so a long table hides it.
function drawTotals({ gpu_time: rows }, side) {
  const work = rows.filter((row) => row.kind !== "idle"),
    idle = rows.find((row) => row.kind === "idle");
  const bound = atLeast(work.some((row) => row.is_lower_bound));
  return element(
    "p.totals",
    isPair && `${LETTERS[side]}: `,
    `All work takes ${bound}${time(sum(work, "total_ns"))}.`,
    idle && ` The gaps between come to ${time(idle.total_ns)}.`,
  );
}

function drawRanking(entries) {
  if (!entries.length) return remark("No kernel, copy or memset was recorded.");
  const name = {
    title: "Name",
    value: (entry) => entry.label.toLowerCase(),
    look: "words.name",
    show: (_, entry) => [
      entry.kind === "kernel" ? entryLink(entry) : entry.label,
      entry.launcher && element("div.remark", entry.launcher.text),
    ],
  };
  const columns = isPair ? pairedColumns() : ownColumns(entries);
  const table = sortableTable([name, ...columns], entries);
  const search = withProperties(element("input"), {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search names, waits and operators",
  });
  search.oninput = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    table.filter((entry) => {
      const remarks = entry.sides.flatMap((row) => [row?.largest_wait, row?.launcher?.text]);
      const text = [entry.name, entry.label, ...remarks].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
  };
  return [
    element("div.caption", element("h2", "GPU time"), search),
    recordings.map(drawTotals),
    table,
    isPair && remark("A change may be noise. `kerntrace diff` tells whether it is."),
  ];
}

function drawLines(recording, side) {
  const lines = recording.gpu_time_by_line ?? [];
  if (!lines.some((each) => each.lines?.length)) return null;
  const all = sum(lines, "total_ns");
  const byLabel = new Map(entries.map((entry) => [entry.sides[side]?.label, entry]));
  const link = (label) =>
    byLabel.get(label)?.kind === "kernel" ? entryLink(byLabel.get(label)) : label;
  const columns = [
    { title: "Line", value: (each) => each.lines?.join(" > ") || "(unknown)", look: "words" },
    { title: "Share", value: (each) => each.total_ns / all, show: (share) => shareBar(share) },
    { title: "Total", value: (each) => each.total_ns, show: time },
    { title: "Launches", value: (each) => sum(each.rows, "launches"), show: count },
    { title: "Largest part", value: (each) => each.rows[0].label, show: link, look: "words.name" },
  ];
  return [element("h2", "GPU time by Python line"), sortableTable(columns, lines)];
}
