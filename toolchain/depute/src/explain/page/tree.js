// The model as a tree. An item is a vertex, a module, or a stack of equal modules that is shown once.

const FEWEST_IN_A_STACK = 2;

function buildTree(report, drawing) {
  const nodes = new Map(report.nodes.map((node) => [node.name, node]));
  const root = { type: "module", path: "", children: [], isOpen: true };
  const modules = [];
  for (const { path, class: className, parent } of drawing.modules) {
    modules.push({ type: "module", path, className, parent: modules[parent] ?? root, children: [], isOpen: false });
  }
  const vertices = drawing.vertices.map((vertex, order) => {
    const node = vertex.kind === "call" ? nodes.get(vertex.name) : undefined;
    const label = node ? node.op.split(".")[1] ?? node.op : vertex.name;
    return { ...vertex, type: "vertex", node, label, order, parent: modules[vertex.module] ?? root, sources: [] };
  });
  const edges = drawing.edges.map(({ from, to, bytes }) => ({ from: vertices[from], to: vertices[to], bytes }));
  for (const edge of edges) {
    edge.crosses = delegateOf(edge.from) !== delegateOf(edge.to);
    edge.to.sources.push(edge.from);
  }
  placeConversions(vertices, edges, root);
  for (const vertex of vertices) attach(vertex);
  summarize(root, new Map());
  linkSiblings(edges);
  return { root, vertices };
}

function delegateOf(vertex) {
  return vertex.node?.delegate ?? null;
}

function ancestors(item) {
  const chain = [];
  for (let at = item; at; at = at.parent) chain.unshift(at);
  return chain;
}

// Quantizers add nodes that name no module. Each joins the module of what it converts, or else of its reader.
function placeConversions(vertices, edges, root) {
  const isStray = (vertex) => vertex.parent === root && /^(quantized_decomposed|torchao)\./.test(vertex.node?.op ?? "");
  for (const vertex of vertices) {
    if (isStray(vertex) && vertex.label.startsWith("quantize")) vertex.parent = vertex.sources[0]?.parent ?? root;
  }
  for (const { from, to } of edges.toReversed()) {
    if (isStray(from) && !from.label.startsWith("quantize")) from.parent = to.parent;
  }
}

// A module joins the tree with its first vertex, so children are in the order in which they run.
function attach(item) {
  if (!item.parent || item.isAttached) return;
  item.isAttached = true;
  item.parent.children.push(item);
  attach(item.parent);
}

// Gives each item its count of ops by place, and a signature that is equal for items that would be drawn alike.
function summarize(item, signatures) {
  let description;
  item.places = new Map();
  if (item.type === "vertex") {
    const node = item.node;
    if (node) item.places.set(node.delegate, 1);
    description = JSON.stringify([item.label, item.result, node?.backend, node?.reasons.map((reason) => reason.kind)]);
  } else {
    for (const child of item.children) summarize(child, signatures);
    for (const child of item.children) {
      for (const [place, count] of child.places) item.places.set(place, count + (item.places.get(place) ?? 0));
    }
    const outer = item.parent?.path ?? "";
    item.label = outer && item.path.startsWith(`${outer}.`) ? item.path.slice(outer.length + 1) : item.path;
    description = `${item.className} ${item.children.map((child) => child.signature).sort()}`;
    item.children = withStacks(item);
  }
  if (!signatures.has(description)) signatures.set(description, signatures.size);
  item.signature = signatures.get(description);
}

// Siblings that are numbered in a row and alike become one stack, which stands where the first of them did.
function withStacks(module) {
  const latest = new Map();
  const runs = module.children.map((child) => {
    const [, stem, number] = (child.type === "module" && child.label.match(/^(.*?)(\d+)$/)) || [];
    return { stem, number: Number(number), members: [child] };
  });
  for (const run of runs.filter((run) => run.stem !== undefined).sort((a, b) => a.number - b.number)) {
    const before = latest.get(run.stem);
    const continues = before && before.number + before.members.length === run.number;
    if (continues && before.members[0].signature === run.members[0].signature) before.members.push(run.members.pop());
    else latest.set(run.stem, run);
  }
  return runs.flatMap(({ members }) => {
    if (members.length < FEWEST_IN_A_STACK) return members;
    const stack = { type: "stack", parent: module, members, shown: members[0] };
    for (const member of members) member.stack = stack;
    return [stack];
  });
}

// Each edge becomes a link in every module that it passes: between two children, or to or from the module's edge.
function linkSiblings(edges) {
  const link = (module, from, to, edge) => {
    module.links ??= new Map();
    if (!module.links.has(from)) module.links.set(from, new Map());
    const targets = module.links.get(from);
    if (!targets.has(to)) targets.set(to, { from, to, crossings: new Map() });
    // One value crosses once, however many read it.
    if (edge.crosses) targets.get(to).crossings.set(edge.from, edge.bytes);
  };
  const drawn = (item) => item.stack ?? item;
  for (const edge of edges) {
    const up = ancestors(edge.from);
    const down = ancestors(edge.to);
    const split = up.findIndex((item, depth) => item !== down[depth]);
    if (drawn(up[split]) !== drawn(down[split])) link(up[split - 1], drawn(up[split]), drawn(down[split]), edge);
    for (let at = split; at < up.length - 1; at++) link(up[at], drawn(up[at + 1]), "out", edge);
    for (let at = split; at < down.length - 1; at++) link(down[at], "in", drawn(down[at + 1]), edge);
  }
}

function reveal(vertex) {
  for (const item of ancestors(vertex.parent)) {
    item.isOpen = true;
    if (item.stack) item.stack.shown = item;
  }
}

function foldAll(module) {
  for (const child of module.children.flatMap((child) => child.members ?? child)) {
    if (child.type !== "module") continue;
    child.isOpen = false;
    foldAll(child);
  }
}

// Shows another member of a stack, unfolded as the last one was.
function showMember(stack, member) {
  const modulesOf = (module) => module.children.map((child) => child.shown ?? child).filter((child) => child.children);
  const copy = (from, to) => {
    to.isOpen = from.isOpen;
    const earlier = new Map(modulesOf(from).map((child) => [child.label, child]));
    for (const child of modulesOf(to)) if (earlier.has(child.label)) copy(earlier.get(child.label), child);
  };
  copy(stack.shown, member);
  stack.shown = member;
}

