// What a job's processes printed, and where they were, as logs.py took it apart.

const LOG_STATES = {
  hung: " hung here",
  unsure: " was inside torch, perhaps in a collective",
  waiting: " was waiting in a collective",
};

// The process that is to blame comes first.
function ownLine(logs) {
  const log = logs.find((each) => each.frame);
  if (!log) return null;
  const { path, line, function: name, source } = log.frame;
  return html(
    "div",
    { class: "own-line" },
    labelled(log.process ? `Your code, on ${log.process}` : "Your code", [
      html("code", {}, `${path}:${line}`),
      `, in ${name}`,
    ]),
    source && html("pre", {}, source),
  );
}

function logText(parts, attributes) {
  const fold = (text, frames) =>
    html("details", {}, html("summary", {}, `${count(frames, "frame")} in libraries`), text);
  const content = parts.map(([text, frames]) => (frames ? fold(text, frames) : text));
  return parts.length > 0 && html("pre", attributes, content);
}

// Where a process was is shown, and what it printed before that is folded away.
function processLog({ process, stack, output, state }) {
  const text = logText(output, { tabindex: 0 });
  if (!process) return text;
  const place = logText(stack, { class: "stack" });
  return html(
    "details",
    { class: "log", open: Boolean(state || !place) && "" },
    html("summary", {}, html("strong", {}, process, LOG_STATES[state])),
    place,
    place && text ? html("details", {}, html("summary", {}, "Its last output"), text) : text,
  );
}
