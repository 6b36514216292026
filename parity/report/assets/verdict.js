// The top of a job: what it is, how it came out, and how much was judged.

function jobTitle(job) {
  const axes = [job.backend, job.engine, job.ranks, job.dtype, job.optimizer, job.mode].join(" · ");
  if (job.name) return [html("strong", {}, job.name), " ", muted(axes)];
  const side = (label, text) =>
    html("span", { class: "side" }, html("strong", {}, label), " ", html("code", {}, text));
  return [
    html("strong", {}, job.op),
    " ",
    // These are read from the runs, so a script that reached no verdict has only defaults.
    job.limit > 0 && muted(axes),
    side("Reference", job.reference),
    side("Candidate", job.candidate),
  ];
}

function checkList(job) {
  const checks = index.checks.filter((name) => job.looks[name]);
  if (job.status !== "pass" && checks.every((name) => job.looks[name] === job.status)) return null;
  function entry(name) {
    const look = job.looks[name];
    const plain = look === "pass" || look === "fail";
    return html("span", {}, badge(look), plain ? name : `${name} (${meaning(look)})`);
  }
  return html("p", { class: "legend" }, checks.map(entry));
}

function divergence({ check, tensor, layer, step }) {
  const what = tensor === check ? check : `${check} of ${tensor}`;
  return `${what}${tensor.includes(layer) ? "" : ` (layer ${layer})`}, ${when(step)}`;
}

const labelled = (label, content) =>
  content && paragraph(html("strong", {}, `${label}: `), content);

function verdictBox(job, details) {
  const { first, message, diagnosis } = details;
  const before = index.checks.slice(0, first ? index.checks.indexOf(first.check) : 0);
  const passed = before.filter((name) => outcome(job, name) === "pass");
  return html(
    "div",
    { class: `notice ${job.status}` },
    labelled("First divergence", first && divergence(first)),
    first && job.status === "fail"
      ? paragraph(message)
      : paragraph(html("strong", {}, job.status), message && `: ${message}`),
    labelled("Earlier checks that passed", passed.join(", ")),
    diagnosis.length > 0 && [
      paragraph(html("strong", {}, "Diagnosis:")),
      html(
        "ul",
        { class: "diagnosis" },
        diagnosis.map((sentence) => html("li", {}, sentence)),
      ),
    ],
    ownLine(details.logs),
    labelled("Against the baseline", job.change),
  );
}

function command(text) {
  const code = html("pre", {}, text);
  let reset;
  async function click({ target }) {
    getSelection().selectAllChildren(code);
    // The clipboard is closed to a page that is served over plain HTTP.
    const copied = await navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    );
    target.textContent = copied ? "Copied" : "Selected";
    clearTimeout(reset);
    reset = setTimeout(() => (target.textContent = "Copy"), 2000);
  }
  return html(
    "div",
    { class: "command" },
    code,
    html("button", { click, "aria-label": "Copy the command" }, "Copy"),
  );
}

function waiver({ name, tensors, covered_by }) {
  const rest = tensors.length > 4 ? ` and ${tensors.length - 4} more` : "";
  const cover = covered_by ? `covered by ${covered_by}` : "covered by nothing";
  return paragraph(`${name}, ${cover}: `, muted(tensors.slice(0, 4).join(", "), rest));
}

// What the verdict rests on, and what it says nothing about.
function scope(job, details) {
  if (!Object.keys(details.checks).length) return null;
  const list = (values, text) => Object.entries(values).map(text).join(", ");
  const notRun = index.checks.filter((name) => details.checks[name] === "not-run");
  const compared = Object.entries(details.compared).filter(([, [, all]]) => all);
  const facts = {
    "Steps judged": details.steps_judged?.toString(),
    Ranks: list(details.sides, ([name, side]) => `${name} ${side.ranks}`),
    "Tensors compared": compared.map(([name, [n, all]]) => `${name} ${n} of ${all}`).join(", "),
    Sensitivity:
      job.status === "pass" &&
      list(details.sensitivity, ([name, error]) => `${name} ${number(error)}`),
    // A file from before there were waivers has no counts either, and can't say "nothing".
    Waived: details.waivers.length ? details.waivers.map(waiver) : compared.length && "nothing",
    "Checks not run": notRun.join(", ") || "none",
  };
  return html(
    "dl",
    { class: "scope" },
    Object.entries(facts).map(([name, value]) =>
      value ? [html("dt", {}, name), html("dd", {}, value)] : null,
    ),
  );
}

function unexercised(paths) {
  if (!paths.length) return null;
  const lines = paths.map((path) => labelled("Not exercised", path));
  return html("div", { class: "notice inconclusive unexercised" }, lines);
}
