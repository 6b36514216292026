// Every element is built here, from text nodes and attributes: no user's text is parsed as HTML.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

// The parser knows SVG's namespace, which spares the page its only URL.
const SVG = document.createRange().createContextualFragment("<svg/>").firstChild.namespaceURI;
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

const byId = (id) => document.getElementById(id);
const muted = (...children) => html("span", { class: "muted" }, children);
const paragraph = (...children) => html("p", {}, children);
const heading = (text) => html("h3", {}, text);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const shape = (sizes) => `(${sizes.join(", ")})`;
const when = (step) => (step ? `step ${step}` : "before the first step");

// NaN and the infinities arrive as strings.
function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (!Number.isFinite(size) || size === 0 || (size >= 0.01 && size < 1e4)) return String(value);
  return Number(value).toExponential().replace("+", "");
}

// A browser may break a line at the minus of an exponent, or anywhere in a narrow column.
function keepFiguresWhole(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  const isProse = (node) => node.parentElement.closest("p, dd, figcaption, .diagnosis");
  for (const node of nodes.filter(isProse)) {
    const parts = node.data.split(/(\b\d{1,3}(?:\.\d{1,9})?e[-+]?\d{1,3}\b)/);
    if (parts.length > 1)
      node.replaceWith(...parts.map((t, i) => (i % 2 ? html("span", { class: "figure" }, t) : t)));
  }
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

function table(kind, titles, rows) {
  const head = html(
    "tr",
    {},
    titles.map((title) => html("th", { scope: "col" }, title)),
  );
  // On a phone, a table of figures is a list of cards, and each cell carries its own title.
  function cell(content, i) {
    const element = content?.tagName === "TD" ? content : html("td", {}, content);
    return fill(element, { "data-title": titles[i] }, []);
  }
  const body = rows.map((row) => html("tr", {}, row.map(cell)));
  const element = html("table", { class: `data ${kind}` }, html("thead", {}, head));
  element.append(html("tbody", {}, body));
  return html("div", { class: "scroll" }, element);
}

// A cell that wraps, preferably between the parts of a name.
const words = (text, ...rest) =>
  html(
    "td",
    { class: "words" },
    text.split(/(?<=\/)/).map((part) => [part, html("wbr", {})]),
    rest,
  );

// Shows the first `limit` items, and a button for all of them.
function abridged(items, limit, noun, draw) {
  const box = html("div", {}, draw(items.slice(0, limit)));
  if (items.length > limit) {
    const click = () => {
      box.replaceChildren(html("div", { tabindex: -1 }, draw(items)));
      box.firstChild.focus({ preventScroll: true });
    };
    box.append(html("button", { class: "link", click }, `Show all ${count(items.length, noun)}`));
  }
  return box;
}
