// The model's layers as a tree, green up to the first divergence.

const LAYER_LOOKS = {
  first: ["fail", "first divergence"],
  fail: ["fail", "fails"],
  follows: ["fail", "follows from the first divergence"],
  inconclusive: ["inconclusive", "inconclusive"],
  pass: ["pass", "passes"],
  "not-run": ["not-run", "not compared"],
};
const worstKind = (kinds) => Object.keys(LAYER_LOOKS).find((k) => kinds.includes(k)) ?? "not-run";

// In the order of the forward pass. A layer whose output was left out is placed by its gradient.
function layerOrder(tensors) {
  const layers = (...checks) =>
    new Set(tensors.filter((t) => t.layer && checks.includes(t.check)).map((t) => t.layer));
  const order = [...layers("forward", "loss")];
  let next = order.length;
  for (const layer of layers("gradient", "update", "state")) {
    if (order.includes(layer)) next = order.indexOf(layer);
    else order.splice(layer.startsWith("input:") ? 0 : next, 0, layer);
  }
  return order;
}

// Checks after the first divergence don't count: they would turn every layer red.
function layerKinds(tensors, first) {
  const turn = (check) => index.checks.indexOf(check);
  const counted = (t) => !first || (t.step === first.step && turn(t.check) <= turn(first.check));
  function kind(t) {
    if (t.status !== "fail") return t.status;
    return isFirst(t, first) ? "first" : t.downstream ? "follows" : "fail";
  }
  const byLayer = groupBy(tensors.filter(counted), (t) => t.layer);
  return (layer) => worstKind((byLayer.get(layer) ?? []).map(kind));
}

function nest(layers, kindOf) {
  const root = { children: new Map() };
  for (const layer of layers) {
    let node = root;
    for (const name of layer.split(layer.includes("/") ? "/" : ".")) {
      if (!node.children.has(name)) node.children.set(name, { name, children: new Map() });
      node = node.children.get(name);
    }
    Object.assign(node, { layer, own: kindOf(layer) });
  }
  return root;
}

const kindBelow = (node) => worstKind([node.own, ...[...node.children.values()].map(kindBelow)]);

function layerNode(node) {
  const kind = kindBelow(node);
  const [look, meaning] = LAYER_LOOKS[kind];
  const label = [
    badge(look),
    " ",
    node.name,
    node.own === "first" && html("strong", {}, " ← first divergence"),
  ];
  const attributes = { class: `layer-${kind}`, title: `${node.layer ?? node.name}: ${meaning}` };
  if (!node.children.size) return html("li", attributes, label);
  const open = ["first", "fail", "inconclusive"].includes(kind) && "";
  const branch = html("details", { open }, html("summary", attributes, label), layerList(node));
  return html("li", { class: "branch" }, branch);
}

const layerList = (node) => html("ul", {}, [...node.children.values()].map(layerNode));

function layerTree({ tensors, tensor_count, first }) {
  const layers = layerOrder(tensors);
  // With some tensors missing, a layer could look green that is not.
  if (tensors.length < tensor_count || layers.length < 2) return null;
  if (first && !layers.includes(first.layer)) return null;
  const explanation = [
    `Checks up to ${first?.check}, ${when(first?.step)}.`,
    first?.direction === "backward" && " The backward pass runs from the last layer to the first.",
    " A faded cross follows from the first divergence; ○ was not compared.",
  ];
  return [
    heading("Layers"),
    first && paragraph(muted(explanation)),
    html("div", { class: "layers" }, layerList(nest(layers, layerKinds(tensors, first)))),
  ];
}
