// The whole page. The address's fragment says which kernel is open, by its rank.

const MOST_FINDINGS = 5;
const entries = joinRankings();
const sideName = (side) =>
  isPair && element("h3.side", `${LETTERS[side]}: ${recordings[side].name}`);

// `draw` gives a recording's bands. Each band is level with the other's, or on a phone above it.
function sideBySide(draw) {
  const bands = recordings.map((recording, side) =>
    draw(recording, side).map((each) => element("div", each)),
  );
  if (!bands.flat().some((band) => band.firstChild)) return null;
  return element(
    isPair ? "div.pair" : "div",
    bands.map((own, side) =>
      [element("div", sideName(side)), ...own].map((band, index) => {
        band.style.setProperty("--place", `${index + 1} / ${side + 1}`);
        return band;
      }),
    ),
  );
}

function drawAlarms(recording) {
  const hasLost = recording.lost > 0 || !recording.lost_is_exact;
  const lines = recording.unfinished.map((line) =>
    element(line.startsWith(" ") ? "p.indented" : "p.heading", prose(line.trim())),
  );
  return [
    [
      hasLost &&
        element("div.alarm", element("p", `${recording.run[0]} The notes below say more.`)),
      lines.length > 0 && element("div.alarm", lines),
    ],
  ];
}

function drawLeadingFindings(recording, side) {
  const { findings } = recording,
    more = findings.slice(MOST_FINDINGS);
  const byLabel = new Map(entries.map((entry) => [entry.sides[side]?.label, entry]));
  const where = ({ kernel, place }) => [
    byLabel.has(kernel) ? ["in ", entryLink(byLabel.get(kernel))] : "in the whole program",
    place && `, at ${place}`,
  ];
  return [
    [
      element("h2", "What to fix"),
      !findings.length && remark("None of kerntrace's rules found a cause here."),
      drawFindings(findings.slice(0, MOST_FINDINGS), where),
      more.length > 0 &&
        element(
          "details",
          element("summary", `${count(more.length)} more`),
          withProperties(drawFindings(more, where), { start: MOST_FINDINGS + 1 }),
        ),
    ],
  ];
}

function drawAbout(recording) {
  return [
    [
      recording.run.map((line) => element("p", prose(line))),
      recording.kernels.length > 0 &&
        element("p", prose("Times include the probes' cost, which `measure_overhead` measures.")),
      recording.notes.map(note),
    ],
  ];
}

function drawEntry(entry) {
  return [
    element("p", withProperties(element("a", "← All kernels"), { href: "#" })),
    element("h2.name", entry.label),
    entry.name !== entry.label && element("p.remark.name", entry.name),
    sideBySide((_, side) => drawKernel(entry, side)),
  ];
}

const settings = new Set(recordings.map((each) => JSON.stringify([each.devices, each.options])));
const noteCount = recordings.flatMap((each) => each.notes).length;
const devices = new Set(recordings.flatMap((each) => each.devices));
const about = element(
  "footer",
  element("h2", isPair ? "About the recordings" : "About the recording"),
  sideBySide(drawAbout),
);
const overview = element(
  "div",
  drawRanking(entries),
  recordings.map((recording, side) =>
    recording.gpu_time_notes.map((each) => remark(`${isPair ? `${LETTERS[side]}: ` : ""}${each}.`)),
  ),
  sideBySide((recording, side) => [
    ...drawLeadingFindings(recording, side),
    drawLines(recording, side),
    traceButtons(recording),
  ]),
);
const detail = element("div");
let overviewScroll = 0;

function route() {
  const entry = entries.find((each) => each.kind === "kernel" && each.address === location.hash);
  if (!overview.hidden) overviewScroll = scrollY;
  overview.hidden = Boolean(entry);
  detail.replaceChildren(element("div", entry && drawEntry(entry)));
  scrollTo(0, entry ? 0 : overviewScroll);
}

document.title = `${recordings.map((each) => each.name).join(" and ")} · kerntrace`;
document.body.append(
  element(
    "header",
    element(
      "h1",
      recordings
        .map((each, side) => (isPair ? `${LETTERS[side]}: ${each.name}` : each.name))
        .join(", "),
    ),
    element(
      "p.remark",
      [...devices, `kerntrace ${version}`].join(" · "),
      noteCount > 0 && [
        " · ",
        button(counted(noteCount, "note"), () => about.scrollIntoView(), "link"),
      ],
    ),
    settings.size > 1 && note("they were recorded on different GPUs, or with different options"),
  ),
  element("main", sideBySide(drawAlarms), overview, detail),
  about,
);
history.scrollRestoration = "manual";
addEventListener("hashchange", route);
route();
