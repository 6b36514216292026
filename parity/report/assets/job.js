// The jobs behind a cell, and all that is known of each.

// The check that speaks for a job: where it first diverged, or else the closest to its limit.
const leadingCheck = (job) =>
  job.onset || index.checks.reduce((a, b) => (used(job, b) > used(job, a) ? b : a));

async function drawJob(body, job, check) {
  try {
    const details = await loadDetails(job);
    if (body.firstChild) return;
    keepFiguresWhole(fill(body, {}, jobBody(job, details, check, body.clientWidth)));
  } catch (error) {
    body.append(`This browser can't show the details (${error.message}). See results.json.`);
    throw error;
  }
}

function jobList(listed, check, onOpen) {
  const look = (job) => (check ? job.looks[check] : job.status);
  const share = (job) => used(job, check ?? leadingCheck(job));
  const worstFirst = listed.toSorted(
    (a, b) => severity(look(a)) - severity(look(b)) || share(b) - share(a) || 0,
  );
  const opened = listed.find((job) => job.id === state.job) ?? worstFirst[0];

  function entry(job) {
    const shown = check ?? leadingCheck(job);
    const measured = isMeasured(job, shown);
    const summary = html(
      "summary",
      { click: () => element.open || onOpen(job) },
      badge(look(job)),
      " ",
      jobTitle(job),
      measured && html("span", { class: "used muted" }, closeness(job, shown)),
      !measured && look(job) === job.status && html("span", { class: "why muted" }, job.why),
    );
    const body = html("div", { class: "job-body" });
    const toggle = () => element.open && !body.firstChild && drawJob(body, job, check);
    const element = html(
      "details",
      { class: "job", open: job === opened && "", toggle },
      summary,
      body,
    );
    return element;
  }
  return abridged(worstFirst, Math.max(50, worstFirst.indexOf(opened) + 1), "job", (some) =>
    some.map(entry),
  );
}

function jobBody(job, details, check, width) {
  return [
    checkList(job),
    verdictBox(job, details),
    details.reproduce && command(details.reproduce),
    scope(job, details),
    unexercised(details.unexercised),
    details.logs.map(processLog),
    details.notes.length > 0 && heading("Notes"),
    details.notes.map((note) => paragraph(muted(note))),
    html(
      "div",
      { class: "side-by-side" },
      [blamedRanks(details), layerTree(details)].map((part) => part && html("div", {}, part)),
    ),
    profile(details, width),
    heatMaps(details),
    tensorTable(details, check),
    planTable(details),
    driftSection(details, width),
    heading("Job"),
    paragraph(html("code", {}, job.id)),
    paragraph(muted(runFacts(details))),
  ];
}

function blamedRanks({ blame, first }) {
  if (!blame || !first || Object.values(blame.mesh).every((size) => size === 1)) return null;
  const title = first.check === "checkpoint" ? "Ranks after the reload" : "Ranks";
  return [heading(title), paragraph(muted(`At ${divergence(first)}.`)), meshPicture(blame)];
}

function profile(details, width) {
  const measured = details.tensors.filter(
    (tensor) => tensor.ratio !== null || tensor.status === "fail",
  );
  const step = details.first?.step ?? measured[0]?.step;
  // These checks repeat the tensors of the others, and matter to the picture only when they fail.
  const repeats = (tensor) =>
    ["replicas", "checkpoint"].includes(tensor.check) && tensor.status === "pass";
  const shown = measured.filter((tensor) => tensor.step === step && !repeats(tensor));
  const whole = details.tensors.length === details.tensor_count;
  if (details.first && step === 0 && shown.length < 2) {
    const reason = "It failed before the first step, so there is no run to chart up to that point.";
    return html("p", { class: "muted no-chart" }, reason);
  }
  if (shown.length < 2 || details.k === null || !(whole || details.first)) return null;
  const which = `${whole ? "each tensor" : "the worst tensors"} ${step ? "in " : ""}${when(step)}`;
  return [
    heading(`Gap ÷ floor of ${which}, in the order of the run`),
    profileChart(shown, details.k, details.first, width),
  ];
}

function heatMaps({ heat_maps }) {
  if (!heat_maps.length) return null;
  const draw = (maps) => html("div", { class: "heat-maps" }, maps.map(heatMap));
  return [heading("Where the error lies"), abridged(heat_maps, 3, "heat map", draw)];
}

// Failures keep the order of the run, causes before effects. Then the closest come first, and
// last those that have no figures.
function worseTensor(a, b) {
  const failed = a.status === "fail" && b.status === "fail";
  return (
    severity(a.status) - severity(b.status) ||
    (failed ? a.downstream - b.downstream : (b.ratio ?? -1) - (a.ratio ?? -1)) ||
    0
  );
}

// Two digits, rounded up far enough to cover the rounding of the error to three.
function passingTolerance(error) {
  if (typeof error !== "number") return null;
  if (error === 0) return 0;
  const [digits, power] = error.toExponential(2).split("e");
  return Number(`${Math.floor(Math.round(100 * digits) / 10) + 1}e${power - 1}`);
}

// The judge leaves out the entries where the reference is 0, and gives 0 if no other is wrong.
function relativeError({ max_rel, max_abs, cosine }) {
  if (max_rel !== 0) return number(max_rel);
  if (max_abs) return "∞";
  return number(cosine === null ? null : 0); // a tensor of zeros has no cosine
}

function tensorTable(details, check) {
  if (!details.tensor_count) return null;
  const tensors = details.tensors.toSorted(
    (a, b) => (b.check === check) - (a.check === check) || worseTensor(a, b),
  );
  const below = (text) => text && html("small", {}, text);
  const at = (place) => below(place?.length > 0 && `at [${place.join(", ")}]`);
  const row = (t) => [
    badge(t.status),
    words(
      t.name,
      below(
        [
          t.shape.length > 0 && shape(t.shape),
          t.note,
          t.downstream && "follows from the first divergence",
        ]
          .filter(Boolean)
          .join(" · "),
      ),
    ),
    t.check,
    t.step || "before 1",
    [number(t.gap), below(t.norm)],
    number(t.floor),
    html("strong", {}, number(t.ratio)),
    [number(t.max_abs), at(t.max_abs_index)],
    [relativeError(t), at(t.max_rel_index)],
    number(t.cosine),
    number(passingTolerance(t.max_abs)),
  ];
  const titles = [
    "",
    "tensor",
    "check",
    "step",
    "gap",
    "floor",
    "gap ÷ floor",
    "largest abs. error",
    "largest rel. error",
    "cosine",
    "atol that would pass",
  ];
  const leading = tensors.some((tensor) => tensor.check === check)
    ? `${check} first, then the rest`
    : "worst first";
  return [
    heading(`Tensors, ${leading}`),
    leftOut(tensors.length, details.tensor_count, "tensor", details.tensors_left_out),
    abridged(tensors, 8, "tensor", (some) => table("tensors", titles, some.map(row))),
  ];
}

function leftOut(held, total, noun, dropped = 0) {
  if (held === total) return null;
  const file = dropped ? `${total - dropped}, and the others passed` : "all";
  const text = `To stay small, this page holds ${held} of ${count(total, noun)}.`;
  return paragraph(muted(`${text} results.json has ${file}.`));
}

function planTable(details) {
  if (!details.weight_count && details.split === null) return null;
  const collectives = Object.entries(details.collectives ?? {}).map(([name, n]) => `${n} ${name}`);
  const shards = (shapes) =>
    new Set(shapes.map(shape)).size === 1
      ? `${shapes.length} × ${shape(shapes[0])}`
      : shapes.map(shape).join(" ");
  const row = (weight) => [
    words(weight.name),
    weight.state + (weight.only_declared ? " (only declared)" : ""),
    shape(weight.shape),
    words(shards(weight.local_shapes)),
    words(weight.reason),
  ];
  const titles = ["weight", "state", "shape", "on the ranks", "reason"];
  const unsplitFirst = details.plan.toSorted(
    (a, b) => (a.state === "split") - (b.state === "split"),
  );
  return [
    heading("Plan"),
    paragraph(
      details.split !== null && `The plan splits ${details.split} of the parameters. `,
      details.collectives
        ? `Collectives in one forward and backward pass: ${collectives.join(", ") || "none"}.`
        : "The runtime's collectives could not be read.",
    ),
    leftOut(details.plan.length, details.weight_count, "weight"),
    details.plan.length > 0 &&
      abridged(details.plan.length > 10 ? unsplitFirst : details.plan, 10, "weight", (some) =>
        table("plan", titles, some.map(row)),
      ),
  ];
}

function driftSection({ drift }, width) {
  if (!drift.length) return null;
  const explanation =
    "The relative distance between the weights of two sides that run freely. It is not judged.";
  return [
    heading("Drift"),
    paragraph(muted(explanation), ` After step ${drift.length}: ${number(drift.at(-1))}.`),
    drift.length > 1 &&
      drift.some((value) => value !== 0) &&
      driftChart(drift, Math.min(width, 200 + 60 * drift.length)),
  ];
}

function runFacts(details) {
  const calls = Object.entries(details.times).map(
    ([side, seconds]) => `${side} ${number(seconds)} s a call`,
  );
  const devices = Object.entries(details.sides)
    .filter(([, side]) => side.device)
    .map(([name, side]) => `${name} on ${side.device}`);
  const stoodIn = [...new Set(Object.values(details.sides).flatMap((side) => side.stood_in))];
  return [
    ...devices,
    ...(stoodIn.length > 0 ? [`stood in for, and not judged: ${stoodIn.join(", ")}`] : []),
    `seed ${details.seed}`,
    count(details.steps, "step"),
    ...(details.accumulate > 1 ? [`${details.accumulate} micro-batches a step`] : []),
    `${number(details.seconds)} s`,
    ...calls,
  ].join(" · ");
}
