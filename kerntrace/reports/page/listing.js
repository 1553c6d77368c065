// A kernel's source, with the time of its waits and ranges beside their lines.

const RELATIONS = { waits: "", "leads to": "leads to the ", range: "range " };
const LOOKS = { waits: "wait", "leads to": "cause", range: "range" };
const INSTRUCTION_BYTES = 16;

function drawListings(recording, kernel) {
  const anchors = [];

  function lineRows(number, text, uses) {
    const isWait = (use) => use.relation === "waits";
    const ns = uses.filter(isWait).reduce((sum, use) => sum + use.total_ns, 0);
    const share = (ns) => ns / Math.max(kernel.warp_ns, 1);
    const explain = (use) => {
      const total = `${time(use.total_ns)} (${percent(share(use.total_ns))})`;
      const facts = [
        use.count && `${total}, ${counted(use.count, "time")}`,
        use.unfinished && `${count(use.unfinished)} had not ended`,
      ];
      const text = `${RELATIONS[use.relation]}${use.what}: ${facts.filter(Boolean).join("; ")}`;
      return element(`span.${LOOKS[use.relation]}`, text);
    };
    const row = element(
      uses.some(isWait) ? "tr.waits" : "tr",
      element(
        "td.number.cost",
        uses.some((use) => isWait(use) && use.count) && [
          element("span.minor", time(ns)),
          shareBar(share(ns), "wait"),
        ],
      ),
      element("td.number.line", number),
      element("td.text", text, uses.length > 0 && element("div.uses", uses.map(explain))),
    );
    if (uses.length) anchors.push({ row, ...uses[0] });
    return row;
  }

  function drawListing({ file, is_code: isCode, remark: why, snippets, uses }) {
    const lineOf = (use) => (use.offset < 0 ? use.line : use.offset / INSTRUCTION_BYTES + 1);
    const label = (line) => (isCode ? `0x${((line - 1) * INSTRUCTION_BYTES).toString(16)}` : line);
    const left = Map.groupBy(uses, (use) => lineOf(use) || use.place);
    const groups = snippets.map(([first, text]) =>
      recording.texts[text].split("\n").map((line, index) => {
        const own = left.get(first + index) ?? [];
        left.delete(first + index);
        return lineRows(String(label(first + index)), line, own);
      }),
    );
    const bare = [...left.values()].map((own) => lineRows("", own[0].place, own));
    const bodies = [...groups, bare].filter((rows) => rows.length);
    return element(
      "div.listing",
      element("h4", file || "Machine code"),
      remark(why),
      element(
        "div.scrolls",
        element(
          "table",
          bodies.map((rows) => element("tbody", rows)),
        ),
      ),
    );
  }

  function show(fits) {
    const found = anchors.find(fits);
    if (!found) return;
    for (const { row } of anchors) row.classList.toggle("chosen", row === found.row);
    found.row.scrollIntoView({ block: "center" });
  }

  const listings = kernel.listings.map(drawListing);
  const key = "Times are sums over all recorded warps, and shares are of all their time.";
  return {
    parts: listings.length
      ? [remark(key), listings]
      : remark("No wait or range was measured at any line. `kerntrace run --auto` records waits."),
    showLine: (file, line) => show((each) => line && each.file === file && each.line === line),
    // A place's name leaves out the folder, so it leads nowhere if two files share it.
    link(place, text = place) {
      const own = anchors.filter((each) => each.place === place.split(" from ")[0]);
      return own.length === 1 ? button(text, () => show((each) => each === own[0]), "link") : text;
    },
  };
}
