// The page's state lives in the URL's fragment, so that any view can be linked to.

const FILTER_KEYS = ["q", "show", ...Object.keys(AXES)];
const DRAWER_KEYS = ["op", "check", "on", "job"];
const without = (keys) => Object.fromEntries(keys.map((key) => [key, null]));
const parse = (fragment) => Object.fromEntries(new URLSearchParams(fragment.slice(1)));

let state = {};
let drawnFilters;
let openedCell;

function record(changes, method, entry = null) {
  const entries = Object.entries({ ...state, ...changes }).filter(
    ([key, value]) => value || (key === "op" && value === ""),
  );
  state = Object.fromEntries(entries);
  history[method](entry, "", `#${new URLSearchParams(state)}`);
}

function go(changes) {
  record(changes, "pushState");
  draw();
}

// A search is one step of the history, however many keys it took.
function search(q) {
  record({ q }, history.state === "search" ? "replaceState" : "pushState", "search");
  draw();
}

// Enter, or leaving the box, makes the next search a step of its own.
const endSearch = () => history.replaceState(null, "");

// From here, Tab goes to the filters and then into the matrix.
function focusOperations() {
  byId("operations").focus({ preventScroll: true });
  byId("operations").scrollIntoView();
}

function filterBy(filters) {
  go({ ...without(FILTER_KEYS), ...filters });
  focusOperations();
}

function draw() {
  // Opening a cell leaves the matrix as it is, so that the focus can return to that cell.
  const filters = JSON.stringify(FILTER_KEYS.map((key) => state[key]));
  if (filters !== drawnFilters) {
    drawnFilters = filters;
    for (const control of byId("filters").children) {
      control.value = state[control.name] ?? "";
      control.classList.toggle("set", Boolean(control.value));
    }
    drawMatrix();
    const filtered = FILTER_KEYS.some((key) => state[key]);
    byId("operations").classList.toggle("filtered", filtered);
    if (filtered) byId("operations").scrollIntoView();
  }
  drawDrawer();
}

function drawDrawer() {
  const drawer = byId("drawer");
  const inCell = "op" in state;
  if (!inCell && !state.job) return hideDrawer();
  const check = index.checks.find((name) => name === state.check);
  const listed = inCell
    ? matchingJobs().filter(
        (job) =>
          job.op === state.op &&
          (!state.on || job.backend === state.on) &&
          (!check || job.looks[check]),
      )
    : jobs.filter((job) => job.id === state.job);
  const title = inCell
    ? [state.op, check, state.on, listed.length > 1 && count(listed.length, "job")]
    : [listed[0]?.op, listed[0]?.backend];
  byId("drawer-title").textContent = title.filter(Boolean).join(" · ") || "Job";
  byId("jobs").replaceChildren(
    listed.length
      ? jobList(listed, check, (job) => record({ job: job.id }, "replaceState"))
      : html("p", { class: "notice skip" }, "This report has no such job."),
  );
  openedCell = inCell
    ? state
    : listed[0] && { op: listed[0].op, check: leadingCheck(listed[0]), on: listed[0].backend };
  if (!drawer.open) drawer.showModal();
  drawer.scrollTop = 0;
}

// The browser gives the focus back to what had it. After a reload or a shared link, nothing had.
function hideDrawer() {
  if (!byId("drawer").open) return;
  byId("drawer").close();
  const returned = document.activeElement.closest("main a, main button");
  if (!returned && openedCell) focusCell(openedCell);
}

// An address may come from another report, which had other backends.
function isKnown([key, value]) {
  if (key === "show") return ROW_FILTERS.has(value);
  if (key === "on") return index.backends.includes(value);
  return !Object.hasOwn(AXES, key) || choices(key).includes(value);
}

function readAddress() {
  state = Object.fromEntries(Object.entries(parse(location.hash)).filter(isKnown));
  draw();
}

function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const wanted = parse(link.hash);
  if (link.id === "skip-link") focusOperations();
  else if (wanted.job) go(wanted);
  else filterBy(wanted);
}

function focusSearch(event) {
  if (event.key !== "/" || event.target.matches("input") || byId("drawer").open) return;
  event.preventDefault();
  byId("filters").firstChild.focus();
}

const closeDrawer = () => go(without(DRAWER_KEYS));
fill(
  byId("drawer"),
  {
    cancel: closeDrawer,
    mousedown: (event) => event.offsetX < 0 && event.target === byId("drawer") && closeDrawer(),
  },
  [],
);
fill(byId("close"), { click: closeDrawer }, []);
fill(byId("matrix"), { keydown: moveInMatrix, focusin: rememberFocus }, []);
fill(document.documentElement, { click: followLink, keydown: focusSearch }, []);
addEventListener("popstate", readAddress);
addEventListener("resize", fitMatrix);
keepFiguresWhole(document.querySelector("main"));
drawFilters();
readAddress();
if (byId("only-job")) {
  fill(byId("only-title"), {}, jobTitle(jobs[0]));
  drawJob(byId("only-job"), jobs[0]);
}
