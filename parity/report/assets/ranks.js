// The two pictures that point at ranks: the mesh, and a tensor's heat map with its shards.

// Ranks count along the last axis first.
function meshPosition(rank, mesh) {
  let stride = Object.values(mesh).reduce((a, b) => a * b, 1);
  return Object.entries(mesh).map(([axis, size]) => {
    stride /= size;
    return `${axis}=${Math.floor(rank / stride) % size}`;
  });
}

const rankNames = (ranks) => `rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")}`;

// Where all these ranks lie. On a plain world size, a rank's number says it all.
function sharedPosition(ranks, mesh) {
  if (Object.keys(mesh).join() === "world") return [];
  const [first, ...others] = ranks.map((rank) => meshPosition(rank, mesh));
  return (first ?? []).filter((place) => others.every((other) => other.includes(place)));
}

function rankLabel(ranks, mesh) {
  const position = sharedPosition(ranks, mesh);
  return rankNames(ranks) + (position.length ? ` (${position.join(", ")})` : "");
}

const RANK_LOOKS = {
  wrong: ["fail", "wrong"],
  apart: ["fail", "apart from the first replica"],
  right: ["pass", "no wrong entry"],
  first: ["skip", "the first replica, or like it"],
  absent: ["not-run", "no part of this tensor"],
};

function meshPicture({ mesh, holders, wrong, apart }) {
  function kind(rank) {
    if (wrong.includes(rank)) return "wrong";
    if (apart.includes(rank)) return "apart";
    if (!holders.includes(rank)) return "absent";
    return apart.length ? "first" : "right";
  }
  const sign = (kind) => (kind === "first" ? "=" : symbol(RANK_LOOKS[kind][0]));
  function tile(rank) {
    const [look, meaning] = RANK_LOOKS[kind(rank)];
    const label = `${rankLabel([rank], mesh)}: ${meaning}`;
    const attributes = { class: `badge rank ${look}`, role: "img", title: label };
    return html("span", { ...attributes, "aria-label": label }, `${sign(kind(rank))} ${rank}`);
  }
  const sizes = Object.values(mesh);
  const ranks = [...Array(sizes.reduce((a, b) => a * b, 1)).keys()];
  const rows = [...groupBy(ranks, (rank) => Math.floor(rank / sizes.at(-1))).values()];
  const grid = () =>
    table(
      "grid",
      ["", ...rows[0].map((rank) => meshPosition(rank, mesh).at(-1))],
      rows.map((row) => [muted(meshPosition(row[0], mesh).slice(0, -1).join(", ")), ...row.map(tile)]),
    );
  const key = [...groupBy(ranks, kind)].map(([kind, some]) =>
    paragraph(`${sign(kind)} ${rankNames(some)}: `, muted(RANK_LOOKS[kind][1])),
  );
  return html(
    "figure",
    { class: "mesh" },
    sizes.length > 1 ? grid() : html("div", { class: "row" }, ranks.map(tile)),
    html("figcaption", {}, key),
  );
}

// The edges, as [row, column, row, column], at which one rank's shard meets another's.
function shardEdges({ shards, shape: [rows, columns], row_boundaries, column_boundaries }) {
  if (!shards.length)
    return [
      ...row_boundaries.map((at) => [at, 0, at, columns]),
      ...column_boundaries.map((at) => [0, at, rows, at]),
    ];
  const overlap = (a, b) => [Math.max(a[0], b[0]), Math.min(a[1], b[1])];
  return shards.flatMap((a) =>
    shards.flatMap((b) => {
      if (a.ranks.join() === b.ranks.join()) return [];
      const [top, bottom] = overlap(a.rows, b.rows);
      const [left, right] = overlap(a.columns, b.columns);
      const beside = a.columns[1] === b.columns[0] && top < bottom;
      const above = a.rows[1] === b.rows[0] && left < right;
      return beside || above ? [[top, left, bottom, right]] : [];
    }),
  );
}

// The fullest label that fits in the shard.
function shardLabel({ ranks, rows, columns }, mesh, x, y) {
  const [width, height] = [x(columns[1]) - x(columns[0]), y(rows[1]) - y(rows[0])];
  const lines = [
    [rankNames(ranks), ...sharedPosition(ranks, mesh)],
    [rankNames(ranks)],
    [ranks.join(",")],
  ].find((lines) => 13 * lines.length <= height && lines.every((l) => 7.2 * l.length <= width));
  const middle = x(columns[0]) + width / 2;
  return (
    lines &&
    svg(
      "text",
      { class: "callout shard", y: y(rows[0]), "text-anchor": "middle" },
      lines.map((line) => svg("tspan", { x: middle, dy: 12 }, line)),
    )
  );
}

// One rank's rectangles, in words. Only those with the same rows are named together.
function shardExtent(own, [rows, columns]) {
  function stretches(way, parts, size) {
    if (parts[0][1] - parts[0][0] === size) return null;
    const texts = parts.map(([a, b]) => (b - a > 1 ? `${a}–${b - 1}` : `${a}`));
    const shown = texts.length > 4 ? [...texts.slice(0, 4), "…"] : texts;
    return shown.map((text, i) => [i ? ", " : ` ${way} `, html("span", { class: "figure" }, text)]);
  }
  const strips = [...groupBy(own, (shard) => shard.columns.join()).values()];
  const grids = groupBy(strips, (strip) => strip.map((shard) => shard.rows).join());
  return [...grids.values()].map((grid, i) => {
    const down = stretches("down", grid[0].map((shard) => shard.rows), rows);
    const across = stretches("across", grid.map((strip) => strip[0].columns), columns);
    return [i > 0 && ";", down || across ? [down, across] : " all of it"];
  });
}

function shardKey({ shards, mesh, shape }) {
  return [...groupBy(shards, (shard) => shard.ranks.join()).values()].map((own) =>
    html("li", {}, `${rankLabel(own[0].ranks, mesh)}:`, muted(shardExtent(own, shape))),
  );
}

function heatMap(map) {
  const [rows, columns] = map.shape;
  const [width, height] = [columns > 1 ? 294 : 60, rows > 1 ? 170 : 44];
  const [x, y] = [(at) => (at / columns) * width, (at) => (at / rows) * height];
  // Where a block starts, as the judge cut them: a block must not seem to cross a shard's edge.
  const start = (block, blocks, size) => Math.floor((block * size) / blocks);
  const errors = map.values.flat().map(Number);
  const largest = errors.filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  const blocks = map.values.map((row, i) =>
    row.map((value, j) => {
      const finite = Number.isFinite(Number(value));
      const [top, bottom] = [i, i + 1].map((at) => y(start(at, map.values.length, rows)));
      const [left, right] = [j, j + 1].map((at) => x(start(at, row.length, columns)));
      const paint = {
        class: `mark ${finite ? "fail" : "error"}`,
        "fill-opacity": finite ? value / (largest || 1) : 1,
      };
      const place = { x: left, y: top, width: right - left, height: bottom - top };
      return svg("rect", { ...place, ...paint }, svg("title", {}, number(value)));
    }),
  );
  const boundaries = shardEdges(map).map(([top, left, bottom, right]) =>
    svg("line", { class: "boundary", x1: x(left), y1: y(top), x2: x(right), y2: y(bottom) }),
  );
  const frame = { class: "grid", fill: "none", x: 0.5, y: 0.5 };
  const label = `${map.check} of ${map.name}, ${when(map.step)}`;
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
      svg("rect", { ...frame, width: width - 1, height: height - 1 }),
      boundaries,
      map.shards.map((shard) => shardLabel(shard, map.mesh, x, y)),
    ),
    html(
      "figcaption",
      {},
      paragraph(label),
      muted(key.join(" ")),
      html("ul", { class: "shards" }, shardKey(map)),
    ),
  );
}
