// One kernel: its findings, and for each build its picture, tables and source.

const nameBlock = ([x, y, z]) => (y || z ? `(${x},${y},${z})` : String(x));

// `where` gives what is to stand for a finding's kernel and place.
function drawFindings(findings, where) {
  return element(
    "ol.findings",
    findings.map((each) =>
      element(
        "li",
        element("p", element("strong", each.cause), " ", where(each)),
        element(
          "p",
          prose(`${each.evidence}.`),
          " ",
          element("span.bound", `A fix saves at most ${time(each.bound_ns)}.`),
        ),
      ),
    ),
  );
}

function drawFacts(kernel) {
  const { tail, warps, warps_launched: launched } = kernel;
  const facts = {
    Launches: `${atLeast(!kernel.launches_is_exact)}${count(kernel.launches)}`,
    "Mean launch": `${atLeast(kernel.is_partial)}${time(kernel.mean_launch_ns)}`,
    Warps: launched > warps ? `${count(warps)} of ${count(launched)}` : count(warps),
    Registers: `${kernel.registers} (${kernel.untraced_registers} untraced)`,
    [tail.is_partial ? "SMs recorded" : "SMs"]: `${tail.sms} of ${tail.device_sms}`,
    Tail: tail.is_partial ? "unknown" : `${time(tail.mean_ns)}, ${percent(tail.idle_share)} idle`,
    "Median block": kernel.median_block_ns == null ? "unknown" : time(kernel.median_block_ns),
  };
  if (kernel.slowdown) {
    const signed = (value) => `${value < 0 ? "" : "+"}${value.toFixed(1)}%`;
    const bounds = kernel.slowdown.interval.map(signed).join(" to ");
    facts["Time with probes"] = `${signed(kernel.slowdown.percent)} (${bounds})`;
  }
  return element(
    "dl.facts",
    Object.entries(facts).map(([name, value]) =>
      element("div", element("dt", name), element("dd", value)),
    ),
  );
}

function drawTimes(kernel, link) {
  const isRest = (row) => row.kind === "rest",
    isWait = (row) => kernel.waits.includes(row);
  const field = (title, name, show, look) => ({ title, value: (row) => row[name], show, look });
  const name = (_, row) =>
    isWait(row)
      ? link(row.name, row.caller ? `${row.name} from ${row.caller}` : row.name)
      : row.name;
  const nests = kernel.rows.some((row) => row.self_share !== row.share);
  const rows = [...kernel.rows, ...kernel.waits, ...kernel.rest];
  const columns = [
    field("Name", "name", name, "words.name"),
    {
      title: "Kind",
      value: (row) => (isRest(row) ? null : row.kind),
      look: "words",
      show: (kind, row) => (isWait(row) ? `${kind} wait` : kind),
    },
    Object.keys(kernel.roles).some(Boolean) && field("Role", "role", null, "words"),
    field("Warp time", "share", (share, row) =>
      shareBar(share, isWait(row) ? "wait" : isRest(row) ? "rest" : ""),
    ),
    rows.some((row) => row.share_error != null) && field("±", "share_error", percent),
    nests && field("As self", "self_share", percent),
    { title: "Count", value: (row) => (isRest(row) ? null : row.count), show: count },
    ...["total", "mean", "p50", "p99"].map((each) =>
      field(
        each.replace(/^[tm]/, (first) => first.toUpperCase()),
        `${each}_ns`,
        time,
      ),
    ),
  ];
  const roles = Object.entries(kernel.roles).map(
    ([role, warps]) => `${role || "no role"}, ${counted(warps, "warp")}`,
  );
  return (
    rows.length > 0 &&
    section(
      "Ranges and waits",
      sortableTable(columns.filter(Boolean), rows),
      kernel.is_estimated &&
        remark("Shares are weighted for the whole run. Counts and times are the recorded warps'."),
      roles.length > 1 &&
        remark(`Each role's shares are of its own warps' time: ${roles.join("; ")}.`),
      [kernel.inferred_roles, kernel.blame, kernel.pipeline]
        .flat()
        .map((each) => each && element("p", prose(`${each.evidence}.`))),
      kernel.blame === null &&
        kernel.waits.length > 0 &&
        remark("This kernel ranks too low to have been searched for roles and late warps."),
    )
  );
}

function drawBuild(recording, kernel, listings, leastNs) {
  const { picture } = kernel;
  const slowest = kernel.slowest_blocks.map(
    (each) =>
      `${nameBlock(each.block)} of launch ${each.launch}, on SM ${each.sm}, ${time(each.duration_ns)}`,
  );
  return [
    [drawFacts(kernel), kernel.notes.map(note)],
    section(
      "One block's warps",
      picture
        ? [
            drawPicture(picture, listings.showLine, leastNs),
            traceButtons(recording, picture.launch),
          ]
        : remark(`No picture: ${kernel.why_no_picture}.`),
      slowest.length > 0 &&
        remark(`The slowest whole blocks of any recorded launch: ${slowest.join("; ")}.`),
    ),
    drawTimes(kernel, listings.link),
    section(
      "Source",
      kernel.is_estimated &&
        remark("Unlike the table's, these shares are not weighted for the whole run."),
      listings.parts,
    ),
  ];
}

function drawContext(recording, label, by, title) {
  const rows = (recording[`gpu_time_by_${by}`] ?? []).flatMap((context) =>
    context.rows
      .filter((each) => each.label === label)
      .map((each) => ({ ...each, path: context[`${by}s`] })),
  );
  const words = ({ path }) => (path ? path.join(" > ") || `(no ${by})` : "(unknown)");
  const columns = [
    { title, value: words, look: "words.name" },
    { title: "Total", value: (row) => row.total_ns, show: time },
    { title: "Launches", value: (row) => row.launches, show: count },
  ];
  rows.sort((a, b) => b.total_ns - a.total_ns);
  return rows.some((row) => row.path?.length) && sortableTable(columns, rows);
}

function drawContexts(recording, { label }) {
  const tables = Object.entries({ operator: "Operators", line: "Python lines", range: "Host ranges" })
    .map(([by, title]) => drawContext(recording, label, by, title))
    .filter(Boolean);
  return tables.length > 0 && section("Where it was launched", element("div.contexts", tables));
}

const buildsOf = (recording, row) =>
  (row?.builds ?? []).map((label) => recording.kernels.find((each) => each.label === label));

// Pictures that stand side by side have one scale.
function longestPicture(entry, build) {
  const pictures = recordings.map(
    (each, side) => buildsOf(each, entry.sides[side])[build]?.picture,
  );
  return Math.max(...pictures.map((each) => (each ? each.end_ns - each.start_ns : 0)));
}

function whyOnlyTimed({ closed_library: library, untouched }) {
  if (library) return `It is ${library}'s, and NVIDIA's licence allows only timing it from outside.`;
  const reason = untouched ? ` It has no probes: ${untouched}.` : "";
  return `None of its warps was recorded, so it was only timed from outside.${reason}`;
}

// It gives bands, which stand level with the other recording's.
function drawKernel(entry, side) {
  const recording = recordings[side],
    row = entry.sides[side];
  if (!row) return [remark("This recording has no kernel of that name.")];
  const builds = buildsOf(recording, row);
  const listings = builds.map((each) => drawListings(recording, each));
  const findings = recording.findings.filter((each) => each.kernel === row.label);
  const place = ({ place }) =>
    place && ["at ", builds.length === 1 ? listings[0].link(place) : place];
  const total = `${atLeast(row.is_lower_bound)}${time(row.total_ns)}`;
  const launches = atLeast(row.is_lower_bound) + counted(row.launches, "launch", "launches");
  return [
    [
      element("p", `${total} in ${launches}, ${percent(row.share)} of the time of all GPU work.`),
      builds.length === 1 &&
        time(row.mean_ns) !== time(builds[0].mean_launch_ns) &&
        remark(`That is ${time(row.mean_ns)} a launch by CUPTI. The times below are the warps'.`),
      !builds.length && remark(whyOnlyTimed(row)),
      findings.length > 0 && section("What to fix", drawFindings(findings, place)),
    ],
    drawContexts(recording, row),
    ...builds.flatMap((each, index) => [
      builds.length > 1 &&
        element("h3.build", each.label.slice(each.name.length).replace(/[()]/g, "")),
      ...drawBuild(recording, each, listings[index], longestPicture(entry, index)),
    ]),
  ];
}
