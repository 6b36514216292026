// The three pictures of a job: gap ÷ floor along the model, drift, and where a tensor is wrong.

const PLOT = { left: 44, right: 10, top: 20, bottom: 150, height: 176 };

// A logarithmic axis. Zero sits at its foot, and what is not a finite number at its head.
function logAxis(values, width) {
  const powers = values
    .map(Number)
    .filter((v) => v > 0 && v < Infinity)
    .map(Math.log10);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), powers[0] ?? 0));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), low + 1));
  const y = (value) => {
    const power = value == null || !(value < Infinity) ? high : Math.max(low, Math.log10(value));
    return PLOT.bottom - ((power - low) / (high - low)) * (PLOT.bottom - PLOT.top);
  };
  const grid = [];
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
  const margin = 56; // room for the name of a check that has one tensor
  width = Math.max(width, PLOT.left + PLOT.right + checks.length * margin + 60);
  const pitch = (width - PLOT.left - PLOT.right - checks.length * margin) / tensors.length;
  // A gap far below the floor is as good as none, and would squeeze the rest of the axis.
  const ratios = tensors.map((tensor) => Math.max(tensor.ratio ?? 0, 0.01));
  const { y, grid } = logAxis([...ratios, limit, 0.1], width);
  const parts = [];
  let start = PLOT.left;
  for (const [check, group] of checks) {
    const end = start + margin + pitch * group.length;
    const points = group.map((t, i) => [
      start + 8 + ((i + 0.5) * (end - start - 16)) / group.length,
      y(t.ratio),
    ]);
    const name = check === "gradient" && end - start > 130 ? "gradient (backward)" : check;
    parts.push(
      svg("line", { class: "grid", x1: end, x2: end, y1: PLOT.top, y2: PLOT.bottom + 20 }),
      svg("text", { x: (start + end) / 2, y: PLOT.bottom + 18, "text-anchor": "middle" }, name),
      trace(points),
      group.map((tensor, i) =>
        profileMark(tensor, ...points[i], Math.min(4, Math.max(2.5, pitch / 2))),
      ),
    );
    const culprit = group.findIndex((t) => t.check === first?.check && t.name === first.tensor);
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
  const title = `${tensor.name}: ${tensor.ratio === null ? tensor.note : number(tensor.ratio)}`;
  return svg("circle", { class: kind, cx, cy, r }, svg("title", {}, title));
}

function callout(name, x, y, width) {
  const anchor = x > width * 0.8 ? "end" : x < width * 0.2 ? "start" : "middle";
  return [
    svg("circle", { class: "ring", cx: x, cy: y, r: 7 }),
    svg("text", { class: "callout", x, y: y - 11, "text-anchor": anchor }, `first: ${name}`),
  ];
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

function heatMap(map) {
  const [rows, columns] = map.shape;
  const [width, height] = [columns > 1 ? 294 : 40, rows > 1 ? 170 : 40];
  const errors = map.values.flat().map(Number);
  const largest = errors.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  const blocks = map.values.map((row, i) =>
    row.map((value, j) => {
      const finite = Number.isFinite(Number(value));
      const [w, h] = [width / row.length, height / map.values.length];
      const paint = {
        class: `mark ${finite ? "fail" : "error"}`,
        "fill-opacity": finite ? value / (largest || 1) : 1,
      };
      const place = { x: j * w, y: i * h, width: w, height: h };
      return svg("rect", { ...place, ...paint }, svg("title", {}, number(value)));
    }),
  );
  const boundary = (x1, y1, x2, y2) => svg("line", { class: "boundary", x1, y1, x2, y2 });
  const boundaries = [
    ...map.row_boundaries.map((at) => (at / rows) * height).map((y) => boundary(0, y, width, y)),
    ...map.column_boundaries
      .map((at) => (at / columns) * width)
      .map((x) => boundary(x, 0, x, height)),
  ];
  const label = `${map.check} of ${map.name}, step ${map.step}`;
  const key = [
    rows > 1 ? `Down: ${map.rows} (${rows}).` : "",
    `Across: ${map.columns} (${columns}).`,
    `Full red is an error of ${number(largest)}.`,
    errors.every(Number.isFinite) ? "" : "Purple is not finite.",
    boundaries.length ? "Dashes divide the ranks' shards." : "",
  ];
  return html(
    "figure",
    {},
    svg(
      "svg",
      { role: "img", "aria-label": label, width, height, "shape-rendering": "crispEdges" },
      blocks,
      svg("rect", {
        class: "grid",
        fill: "none",
        x: 0.5,
        y: 0.5,
        width: width - 1,
        height: height - 1,
      }),
      boundaries,
    ),
    html("figcaption", {}, paragraph(label), muted(key.join(" "))),
  );
}
