// The two charts of a job: gap ÷ floor along the model, and drift.

const PLOT = { left: 48, right: 10, top: 22, bottom: 160, height: 198 };

const offScale = (value) => value == null || !(value < Infinity);

// A logarithmic axis. Zero sits at its foot, and what is not a finite number in a band above it.
function logAxis(values, width) {
  const powers = values
    .map(Number)
    .filter((v) => v > 0 && v < Infinity)
    .map(Math.log10);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? 0));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), low + 1));
  const banded = values.some(offScale);
  const top = PLOT.top + (banded ? 38 : 0);
  const y = (value) => {
    if (offScale(value)) return PLOT.top + 6;
    const power = Math.max(low, Math.log10(value));
    return PLOT.bottom - ((power - low) / (high - low)) * (PLOT.bottom - top);
  };
  const band = { x: PLOT.left, y: PLOT.top - 3, width: width - PLOT.left - PLOT.right, height: 30 };
  const grid = banded
    ? [
        svg("rect", { class: "band", ...band }),
        svg("text", { x: PLOT.left + 4, y: PLOT.top + 23 }, "off the scale: infinite or unmeasured"),
      ]
    : [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 5)) {
    const value = Number(`1e${power}`);
    grid.push(
      svg("line", {
        class: "grid",
        x1: PLOT.left,
        x2: width - PLOT.right,
        y1: y(value),
        y2: y(value),
      }),
      svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    );
  }
  return { y, grid };
}

const trace = (points) => svg("polyline", { class: "trace", points: points.join(" ") });
const plot = (label, width, ...parts) =>
  html(
    "div",
    { class: "scroll" },
    svg("svg", { role: "img", "aria-label": label, width, height: PLOT.height }, parts),
  );

function profileChart(tensors, limit, first, width) {
  const checks = [...groupBy(tensors, (tensor) => tensor.check)];
  // Room for the name of a check that has one tensor. Where that is tight, names take two lines.
  const room = (width - PLOT.left - PLOT.right) / checks.length;
  const [margin, lines] = room > 80 ? [64, 1] : [Math.min(room, 34), 2];
  const pitch = (width - PLOT.left - PLOT.right - checks.length * margin) / tensors.length;
  // A gap far below the floor is as good as none, and would squeeze the rest of the axis.
  const ratios = tensors.map(({ ratio }) => (offScale(ratio) ? null : Math.max(ratio, 0.01)));
  const { y, grid } = logAxis([...ratios, limit, 0.1], width);
  const parts = [];
  let start = PLOT.left;
  for (const [turn, [check, group]] of checks.entries()) {
    const end = start + margin + pitch * group.length;
    const points = group.map((t, i) => [
      start + 8 + ((i + 0.5) * (end - start - 16)) / group.length,
      y(t.ratio),
    ]);
    const name = check === "gradient" && end - start > 130 ? "gradient (backward)" : check;
    parts.push(
      svg("line", { class: "grid", x1: end, x2: end, y1: PLOT.top, y2: PLOT.bottom + 6 }),
      label(name, (start + end) / 2, PLOT.bottom + 18 + 13 * (turn % lines), width),
      trace(points),
      group.map((tensor, i) =>
        profileMark(tensor, ...points[i], Math.min(4, Math.max(2.5, pitch / 2))),
      ),
    );
    const culprit = group.findIndex((t) => isFirst(t, first));
    if (culprit >= 0) parts.push(callout(first.tensor, ...points[culprit], width));
    start = end;
  }
  return plot(
    "gap ÷ floor of each tensor",
    width,
    grid,
    svg("line", { class: "limit", x1: PLOT.left, x2: start, y1: y(limit), y2: y(limit) }),
    svg("text", { x: PLOT.left + 4, y: y(limit) - 4 }, `limit ${number(limit)}`),
    parts,
  );
}

function profileMark(tensor, cx, cy, r) {
  const kind = `mark ${tensor.status} ${tensor.downstream ? "downstream" : ""}`;
  const figure = offScale(tensor.ratio) ? "off the scale" : number(tensor.ratio);
  const title = [`${tensor.name}: ${figure}`, tensor.note].filter(Boolean).join("; ");
  return svg("circle", { class: kind, cx, cy, r }, svg("title", {}, title));
}

// Centred on x, as far as the picture's edges allow.
function label(text, x, y, width, kind) {
  const half = 3.6 * text.length;
  x = Math.max(half, Math.min(x, width - half));
  return svg("text", { class: kind, x, y, "text-anchor": "middle" }, text);
}

function callout(name, x, y, width) {
  const fits = Math.floor(width / 7.2) - 8;
  const text = `first: ${name.length > fits ? `…${name.slice(-fits)}` : name}`;
  const ring = svg("circle", { class: "ring", cx: x, cy: y, r: 7 });
  return [ring, label(text, x, y - 11, width, "callout")];
}

function driftChart(drift, width) {
  const { y, grid } = logAxis(drift, width);
  const pitch = (width - PLOT.left - PLOT.right) / drift.length;
  const points = drift.map((value, i) => [PLOT.left + (i + 0.5) * pitch, y(value)]);
  const every = Math.ceil(56 / pitch);
  const marks = points.map(([cx, cy], i) => [
    svg("circle", { class: "mark", cx, cy, r: 3 }, svg("title", {}, number(drift[i]))),
    i % every
      ? null
      : svg("text", { x: cx, y: PLOT.bottom + 18, "text-anchor": "middle" }, `step ${i + 1}`),
  ]);
  return plot("drift after each step", width, grid, trace(points), marks);
}
