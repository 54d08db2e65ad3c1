// The text around the picture. Text from the model only ever goes through textContent.

const MOST_RESULTS = 200;
const MOST_BLOCKERS = 10;

function byId(id) {
  return document.getElementById(id);
}

function add(parent, tag, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  return element;
}

function showHeader(title, report, colours) {
  const delegated = report.nodes.filter((node) => node.delegate).length;
  document.title = byId("title").textContent = title;
  byId("totals").textContent = `${delegated} of ${report.nodes.length} nodes delegated; delegates: ${report.delegates.length}`;
  const firstRegions = new Map();
  for (const { name, backend } of report.delegates) if (!firstRegions.has(backend)) firstRegions.set(backend, name);
  for (const [label, region] of [...firstRegions, ["not delegated", null]]) {
    const entry = add(byId("legend"), "span");
    add(entry, "i").style.background = colours.get(region);
    entry.append(label);
  }
  const entry = add(byId("legend"), "span");
  add(entry, "i").className = "crossing";
  entry.append("crosses a boundary");
}

function showDetail(vertex, report) {
  const node = vertex.node;
  const region = report.delegates.find((delegate) => delegate.name === node?.delegate);
  const place = region && `${region.name} (${region.backend}), ${formatBytes(region.boundary_bytes)} in and out`;
  const facts = [
    ["op", node?.op ?? vertex.kind],
    ["runs in", node && (place ?? "no delegate")],
    ...(node?.reasons ?? []).map((reason) => [`why not ${reason.backend}`, reason.message]),
    ["why in float", node?.in_float],
    ["result", vertex.result],
    ["weights", vertex.weight_bytes && formatBytes(vertex.weight_bytes)],
    ["module", node?.module],
    ["source_fn", node?.source_fn],
    ["source", node?.source],
  ];
  byId("detail").replaceChildren();
  add(byId("detail"), "h2", vertex.name);
  const list = add(byId("detail"), "dl");
  for (const [term, value] of facts.filter(([, value]) => value)) {
    add(list, "dt", term);
    add(list, "dd", value);
  }
}

function searchText(vertex) {
  const node = vertex.node;
  const facts = node ? [node.op, node.module, node.source_fn, node.source, node.delegate ?? "left", node.backend] : [];
  const reasons = (node?.reasons ?? []).map((reason) => reason.message);
  return [vertex.name, ...facts, ...reasons, node?.in_float && `in float ${node.in_float}`].join(" ").toLowerCase();
}

function showResults(found, isSearching, goTo) {
  const section = byId("results");
  section.hidden = !isSearching;
  section.replaceChildren();
  add(section, "h2", `${found.length} found`);
  const list = add(section, "div");
  for (const vertex of found.slice(0, MOST_RESULTS)) {
    add(list, "button", `${vertex.name}  ${vertex.node?.module ?? ""}`).onclick = () => goTo(vertex);
  }
}

function showNotes(report) {
  const describe = (blocker) =>
    `${blocker.op}: delegates ${blocker.delegates_before} \u2192 ${blocker.delegates_after}, ` +
    `${formatBytes(Math.abs(blocker.bytes_saved))} ${blocker.bytes_saved < 0 ? "more" : "less"} across boundaries`;
  const inFloat = new Set(report.nodes.filter((node) => node.in_float).map((node) => `${node.op}: ${node.in_float}`));
  const removed = report.identities.length ? [`${report.identities.length} that did nothing, such as ${report.identities[0]}`] : [];
  const sections = [["Warnings", report.warnings], ["Notes", report.notes], ["In float", [...inFloat]], ["Removed", removed]];
  for (const backend of new Set(report.blockers.map((blocker) => blocker.backend))) {
    const own = report.blockers.filter((blocker) => blocker.backend === backend);
    sections.push([`If ${backend} supported these`, own.slice(0, MOST_BLOCKERS).map(describe)]);
  }
  for (const [heading, lines] of sections.filter(([, lines]) => lines.length)) {
    add(byId("notes"), "h2", heading);
    const list = add(byId("notes"), "ul");
    for (const line of lines) add(list, "li", line);
  }
}

