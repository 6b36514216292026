// The matrix and its filters.

const AXES = {
  backend: "All backends",
  engine: "All engines",
  dtype: "All dtypes",
  world_size: "All world sizes",
  optimizer: "All optimizers",
  mode: "All modes",
};
const SHORT_NAMES = new Map([["tensorflow", "tf"]]);
const SEARCHED = ["op", "case", "id", "backend", "status", "why", "diagnosis", "unexercised"];
const ROWS_AT_FIRST = 250;

const those = (test) => (among) => among.filter(test);
const STATUSES = new Set(jobs.map((job) => job.status));

// These pick rows rather than jobs, so that a failure is seen beside the backends that passed.
const ROW_FILTERS = new Map([
  ["failures", ["Failures", those((job) => index.failing.includes(job.status))]],
  ["not-passing", ["Anything but a pass", those((job) => job.status !== "pass")]],
  ["disagree", ["Backends disagree", disagreeing]],
  ["weak", ["Not wholly split", those((job) => job.weak)]],
  ["unexercised", ["Something not exercised", those((job) => job.unexercised)]],
  ...(index.hasBaseline
    ? [["changed", ["Changed since the baseline", those((job) => job.change)]]]
    : []),
  ...[...STATUSES].map((status) => [
    status,
    [`Status: ${status}`, those((job) => job.status === status)],
  ]),
]);

function choices(axis) {
  const values = [...new Set(jobs.map((job) => job[axis]))];
  return values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
}

function matchingJobs(axes = Object.keys(AXES), among = jobs) {
  const terms = (state.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const found = (job) => {
    job.text ??= [...SEARCHED.map((field) => job[field]), SHORT_NAMES.get(job.backend)]
      .join(" ")
      .toLowerCase();
    return terms.every((term) => job.text.includes(term));
  };
  return among.filter(
    (job) => axes.every((a) => !state[a] || job[a] === state[a]) && (!terms.length || found(job)),
  );
}

const worstJob = (row) => row.reduce((a, b) => (severity(b.status) < severity(a.status) ? b : a));

function matchingRows(matching) {
  const pick = ROW_FILTERS.get(state.show)?.[1] ?? ((all) => all);
  // One backend's view still needs the others to know where they disagree.
  const among =
    state.show === "disagree"
      ? matchingJobs(Object.keys(AXES).filter((a) => a !== "backend"))
      : matching;
  const wanted = new Set(pick(among).map((job) => job.op));
  const byOp = groupBy(matching, (job) => job.op);
  const rows = index.ops.filter((op) => wanted.has(op) && byOp.has(op)).map((op) => byOp.get(op));
  const worst = new Map(rows.map((row) => [row, severity(worstJob(row).status)]));
  const onset = (row) =>
    index.checks.findIndex((check) => row.some((job) => job.looks[check] === "fail"));
  return rows.sort((a, b) => worst.get(a) - worst.get(b) || onset(a) - onset(b));
}

function drawFilters() {
  const select = (name, label, options) =>
    html(
      "select",
      {
        name,
        "aria-label": name.replace("_", " "),
        change: (event) => go({ [name]: event.target.value }),
      },
      [["", label], ...options].map(([value, text]) => html("option", { value }, text)),
    );
  const axes = Object.entries(AXES).map(([axis, label]) => {
    const values = choices(axis);
    const text = (value) => (axis === "world_size" ? `World size ${value}` : value);
    return (
      values.length > 1 &&
      select(
        axis,
        label,
        values.map((value) => [value, text(value)]),
      )
    );
  });
  fill(byId("filters"), {}, [
    html("input", {
      name: "q",
      type: "search",
      "aria-label": "search",
      placeholder: "Search names, messages, diagnoses",
      input: (event) => search(event.target.value),
      change: endSearch,
    }),
    select(
      "show",
      "All operations",
      [...ROW_FILTERS].map(([name, [label]]) => [name, label]),
    ),
    axes,
  ]);
}

function drawMatrix(limit = ROWS_AT_FIRST) {
  const rows = matchingRows(matchingJobs());
  const backends = index.backends.filter((backend) => !state.backend || backend === state.backend);
  const looks = new Set();
  const matrix = byId("matrix");
  matrix.className = backends.length === 1 ? "single" : "";
  matrix.replaceChildren();
  if (rows.length) {
    const body = rows.slice(0, limit).map((row) => matrixRow(row, backends, looks));
    matrix.append(matrixHead(backends), html("tbody", {}, body));
    matrix.querySelector("button").tabIndex = 0;
  }
  fitMatrix();
  const gone = state.show === "changed" ? matchingJobs(Object.keys(AXES), vanished) : [];
  byId("vanished").replaceChildren(gone.length ? vanishedList(gone) : "");

  const legend = LOOKS.filter((look) => looks.has(look))
    .reverse()
    .map((look) => html("span", {}, badge(look), meaning(look)));
  const bar = html("span", {}, html("span", { class: "bar-sample" }), "share of the limit used");
  const figures = backends.length === 1 ? html("span", {}, "figures are gap ÷ floor") : "";
  byId("legend").replaceChildren(...legend, ...(rows.length ? [bar, figures] : []));

  const action = (text, click) => [" ", html("button", { class: "link", click }, text)];
  function showAll() {
    drawMatrix(Infinity);
    matrix.tBodies[0].rows[limit].querySelector("button").focus();
  }
  const shown = `${Math.min(rows.length, limit)} of ${count(index.ops.length, "operation")}, the worst first.`;
  const none = jobs.length ? "Nothing matches." : "There are no results.";
  byId("shown").replaceChildren(
    html(
      "span",
      {},
      rows.length ? `${shown} Select a cell to see its jobs.` : !gone.length && none,
      rows.length > limit && action(`Show all ${rows.length}`, showAll),
      FILTER_KEYS.some((key) => state[key]) && action("Clear the filters", () => filterBy({})),
    ),
  );
}

// The baseline's jobs that this run lacks. They have no checks to put in a row.
function vanishedList(gone) {
  const entry = (job) => html("li", {}, job.id, " ", muted(`was ${job.status}`));
  const draw = (some) => html("ul", { class: "changed" }, some.map(entry));
  return html(
    "div",
    { class: "notice fail" },
    html("strong", {}, `${count(gone.length, "job")} vanished`),
    abridged(gone, 20, "job", draw),
  );
}

// A header can't stick to the window from inside a box that scrolls sideways. So the matrix gets
// such a box only if it needs one, and then scrolls both ways in it.
function fitMatrix() {
  const box = byId("matrix").parentElement;
  box.classList.toggle("scroll", byId("matrix").offsetWidth > box.offsetWidth);
}

function matrixHead(backends) {
  const checks = index.checks.map((check) =>
    html("th", { class: "first", scope: "colgroup", colspan: backends.length }, check),
  );
  const names = index.checks.map(() =>
    backends.map((backend, i) =>
      html(
        "th",
        { class: `backend ${i ? "" : "first"}`, scope: "col", title: backend },
        (backends.length > 1 && SHORT_NAMES.get(backend)) || backend,
      ),
    ),
  );
  return html(
    "thead",
    {},
    html("tr", {}, html("th", { class: "op" }, "operation"), checks),
    html("tr", {}, html("td", { class: "op" }), names),
  );
}

function matrixRow(row, backends, looks) {
  const { op } = row[0];
  const byBackend = groupBy(row, (job) => job.backend);
  const cells = index.checks.map((check) =>
    backends.map((backend, i) => {
      const behind = (byBackend.get(backend) ?? []).filter((job) => job.looks[check]);
      const content = behind.length
        ? matrixCell(behind, check, backends.length === 1, looks)
        : muted("·");
      return html(
        "td",
        { class: !i && "first", title: !behind.length && "No job has this check" },
        content,
      );
    }),
  );
  const { status, onset } = worstJob(row);
  const name = html(
    "button",
    { class: "link", tabindex: -1, title: op, click: () => go({ op }) },
    // On a phone, the cells that failed may be scrolled out of sight.
    status !== "pass" && badge(status),
    html("span", { class: "name" }, op || "(unnamed)"),
    onset && html("small", { class: "onset muted" }, `at ${onset}`),
  );
  return html("tr", {}, html("th", { class: "op", scope: "row" }, name), cells);
}

function matrixCell(behind, check, wide, looks) {
  const { op, backend } = behind[0];
  const look =
    LOOKS[behind.reduce((worst, job) => Math.min(worst, severity(job.looks[check])), Infinity)];
  const alike = behind.filter((job) => job.looks[check] === look);
  const worst = alike.reduce((a, b) => (used(b, check) > used(a, check) ? b : a));
  const [measured, ratio] = [isMeasured(worst, check), worst.ratios[check]];
  const share = `${alike.length} of ${count(behind.length, "job")}`;
  const how = measured ? `, ${closeness(worst, check)}` : "";
  const label = `${op}, ${check}, ${backend}: ${meaning(look)} in ${share}${how}`;
  const figure = () => (ratio < Infinity ? number(Number(ratio.toPrecision(2))) : "∞");
  looks.add(look);
  return html(
    "button",
    {
      class: `cell ${look}`,
      style: measured && `--used: ${percent(Math.min(used(worst, check), 1))}`,
      title: label,
      "aria-label": label,
      tabindex: -1,
      click: () => go({ op, check, on: backend }),
    },
    symbol(look),
    wide && measured && ` ${figure()}`,
  );
}

// The matrix is one stop for the Tab key, and the arrows move within it.
function moveInMatrix(event) {
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[
    event.key
  ];
  if (!step || event.altKey || event.metaKey) return;
  event.preventDefault();
  const { rows } = byId("matrix").tBodies[0];
  let cell = event.target.parentElement;
  do {
    cell = rows[cell.parentElement.sectionRowIndex + step[0]]?.cells[cell.cellIndex + step[1]];
  } while (cell && !cell.querySelector("button"));
  cell?.querySelector("button").focus();
}

function rememberFocus({ target }) {
  byId("matrix").querySelector('[tabindex="0"]').tabIndex = -1;
  target.tabIndex = 0;
  // The browser takes a cell under the sticky header for one in view.
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// The cell that leads to these jobs, or else the name of their row.
function focusCell({ op, check, on }) {
  const names = [...byId("matrix").querySelectorAll("tbody th button")];
  const name = names.find((each) => each.title === op);
  const cells = [...(name?.closest("tr").querySelectorAll(".cell") ?? [])];
  (cells.find((cell) => cell.ariaLabel.startsWith(`${op}, ${check}, ${on}:`)) ?? name)?.focus();
}
