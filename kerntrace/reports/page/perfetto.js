// Hands the page's own trace to Perfetto's UI, within the browser, or saves it.

const PING_MS = 100;

const traceName = (recording) => `${recording.name.replace(/^.*\/|\.ktrace$/g, "")}.pftrace`;
const traceBytes = (recording) =>
  Uint8Array.from(atob(recording.trace.base64), (each) => each.charCodeAt(0));

// The UI hears nothing until it has loaded, so it is asked until it answers.
function openInPerfetto(recording, link, status) {
  const origin = new URL(link).origin,
    ui = window.open(link);
  if (!ui) {
    status.textContent = "The browser blocked the new tab. Allow it, or save the trace.";
    return;
  }
  status.textContent = `Waiting for ${origin}. If it cannot be reached, save the trace.`;
  const pinging = setInterval(() => (ui.closed ? end() : ui.postMessage("PING", "*")), PING_MS);
  addEventListener("message", hear);

  function hear(event) {
    if (event.source !== ui || event.origin !== origin || event.data !== "PONG") return;
    end();
    const [buffer, name] = [traceBytes(recording).buffer, traceName(recording)];
    ui.postMessage({ perfetto: { buffer, title: name, fileName: name } }, origin);
  }

  function end() {
    clearInterval(pinging);
    removeEventListener("message", hear);
    status.textContent = "";
  }
}

function saveTrace(recording) {
  const href = URL.createObjectURL(new Blob([traceBytes(recording)]));
  withProperties(element("a"), { href, download: traceName(recording) }).click();
}

// With no launch, the UI opens on the whole trace.
function traceButtons(recording, launch) {
  const { trace } = recording,
    status = withProperties(element("span.remark"), { role: "status" });
  const what = launch === undefined ? "the trace" : `launch ${launch}`;
  const open = () => openInPerfetto(recording, trace.links[launch] ?? trace.link, status);
  return [
    trace.base64 &&
      element(
        "p.actions",
        button(`Open ${what} in Perfetto`, open, "action"),
        button("Save the trace", () => saveTrace(recording), "action"),
        status,
      ),
    trace.notes.map((each) => remark(`In this page's trace, ${each}.`)),
  ];
}
