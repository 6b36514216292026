// The jobs that page.py indexed, and the details that packing.py compressed.

const index = JSON.parse(byId("index").textContent);

const WEAK_PASSES = {
  gathered: ["✓g", "pass, with weights gathered to compute"],
  replicated: ["✓r", "pass, with a layer left replicated"],
  declared: ["✓d", "pass, but the split is only declared"],
};
const LOOKS = Object.keys(index.symbols).flatMap((status) =>
  status === "pass" ? [...Object.keys(WEAK_PASSES), status] : status,
);
const severity = (look) => (look ? LOOKS.indexOf(look) : LOOKS.length);
const symbol = (look) => WEAK_PASSES[look]?.[0] ?? index.symbols[look];
const meaning = (look) => WEAK_PASSES[look]?.[1] ?? look;
const badge = (look) =>
  html(
    "span",
    { class: `badge ${look}`, role: "img", title: meaning(look), "aria-label": look },
    symbol(look),
  );

function readJob([id, fields, cells, ratios], position) {
  const job = { id, position, looks: {}, ratios: {} };
  index.fields.forEach((name, i) => (job[name] = index.words[fields[i]]));
  index.checks.forEach((check, i) => {
    job.looks[check] = index.words[cells[i]];
    // NaN compares with nothing, and is as bad as can be.
    if (ratios[i] !== null) job.ratios[check] = ratios[i] === "NaN" ? Infinity : Number(ratios[i]);
  });
  if (job.weak && job.looks.placement === "pass") job.looks.placement = job.weak;
  return job;
}

const jobs = index.jobs.map(readJob);
const vanished = index.vanished.map(readJob);

const outcome = (job, check) => (job.looks[check] in WEAK_PASSES ? "pass" : job.looks[check]);

// The share of its limit that a check's worst tensor used; -1 where nothing was measured.
const used = (job, check) => (check in job.ratios ? job.ratios[check] / job.limit : -1);

// Whether gap ÷ floor accounts for the check's status. A wrong shape or placement has no gap.
const isMeasured = (job, check) =>
  used(job, check) >= (["fail", "known-failure"].includes(job.looks[check]) ? 1 : 0);

function closeness(job, check) {
  const ratio = job.ratios[check];
  return ratio < Infinity
    ? `up to ${number(ratio)} times the floor; the limit is ${Number(job.limit)}`
    : "off the scale";
}

const isFirst = (tensor, first) =>
  tensor.check === first?.check && tensor.name === first.tensor && tensor.step === first.step;

// Jobs that differ only in their backend, and came out differently.
function disagreeing(among) {
  const twins = groupBy(among, (job) =>
    job.id.replace(`-${job.backend}-${job.engine}-`, `-${job.engine}-`),
  );
  const differ = (values) => new Set(values.filter((v) => v && v !== "not-run")).size > 1;
  const disagree = (group) =>
    differ(group.map((job) => job.status)) ||
    index.checks.some((check) => differ(group.map((job) => outcome(job, check))));
  return [...twins.values()].filter(disagree).flat();
}

const chunks = new Map();
const pageRead = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

async function inflate(chunk) {
  await pageRead;
  const bytes = Uint8Array.from(atob(byId(`chunk-${chunk}`).textContent), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

async function loadDetails(job) {
  const chunk = Math.floor(job.position / index.jobsPerChunk);
  if (!chunks.has(chunk)) chunks.set(chunk, inflate(chunk));
  const details = (await chunks.get(chunk))[job.position % index.jobsPerChunk];
  const columns = Object.entries(details.tensors);
  const tensors = details.tensors.name.map((_, row) =>
    Object.fromEntries(columns.map(([field, values]) => [field, values[row]])),
  );
  return { ...details, tensors };
}
