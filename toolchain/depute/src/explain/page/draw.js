// Turns laid-out boxes into SVG. Text from the model only ever goes through textContent.

const LEFT_COLOUR = "#c2362b";
const HUES = [205, 45, 140, 275, 175, 85];
// A folded module's bar has no more stripes than this.
const MOST_STRIPES = 400;

// The hue is the backend's, and its regions alternate in lightness.
function regionColours(delegates) {
  const counts = new Map();
  const colours = new Map([[null, LEFT_COLOUR]]);
  for (const { name, backend } of delegates) {
    const earlier = counts.get(backend) ?? 0;
    counts.set(backend, earlier + 1);
    const hue = HUES[[...counts.keys()].indexOf(backend) % HUES.length];
    colours.set(name, `hsl(${hue} 72% ${earlier % 2 ? 85 : 68}%)`);
  }
  return colours;
}

function formatBytes(bytes) {
  const unit = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${Number((bytes / 1000 ** unit).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][unit]}`;
}

function shape(parent, tag, attributes, text) {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return element;
}

function pressable(parent, attributes, name, press) {
  const group = shape(parent, "g", { ...attributes, role: "button", tabindex: 0, "aria-label": name });
  group.onclick = press;
  group.onkeydown = (event) => event.key === "Enter" && press();
  return group;
}

// `page` has the colours, what is found and chosen, and what to do on a click. Each item's place is noted in it.
function drawBox(parent, box, origin, page) {
  const item = box.item;
  page.placed.set(item, { ...origin, width: box.width, height: box.height });
  if (item.type === "vertex") return drawVertex(parent, box, origin, page);
  if (item.parent) drawModule(parent, box, origin, page);
  if (!item.isOpen) return;
  const lines = shape(parent, "g", { transform: `translate(${origin.x} ${origin.y})` });
  for (const inner of box.boxes) {
    drawBox(parent, inner, { x: origin.x + inner.x - inner.width / 2, y: origin.y + inner.y }, page);
  }
  const labels = shape(parent, "g", { transform: lines.getAttribute("transform") });
  // Links share lanes, so those that cross a boundary go on top.
  for (const link of box.links.toSorted((a, b) => a.crossings.size - b.crossings.size)) drawLink(lines, labels, link);
}

function marks(item, page) {
  return `${page.found.has(item) ? "found" : ""} ${page.chosen === item ? "chosen" : ""}`;
}

function drawVertex(parent, { item, width, height }, { x, y }, page) {
  const kind = !item.node ? "leaf" : item.node.delegate ? "op" : "op left";
  const attributes = { class: `${kind} ${marks(item, page)}`, transform: `translate(${x} ${y})` };
  const group = pressable(parent, attributes, item.name, () => page.choose(item));
  const fill = item.node ? { fill: page.colours.get(item.node.delegate) } : {};
  shape(group, "rect", { class: "mark", width, height, rx: item.node ? 4 : 11, ...fill });
  shape(group, "text", { x: width / 2, y: 15, "text-anchor": "middle" }, shortened(item.label));
}

function drawModule(parent, { item, width, height }, { x, y }, page) {
  const transform = `translate(${x} ${y})`;
  const behind = item.isOpen ? "frame" : "card";
  for (const shift of item.stack ? [6, 3] : []) {
    shape(parent, "rect", { class: "card", transform, x: shift, y: shift, width, height, rx: 5 });
  }
  if (item.stack) shape(parent, "rect", { class: "card", transform, width, height, rx: 5 });
  shape(parent, "rect", { class: behind, transform, width, height, rx: 5 });
  const attributes = { class: `module ${item.isOpen ? "" : marks(item.stack ?? item, page)}`, transform, "aria-expanded": item.isOpen };
  const group = pressable(parent, attributes, item.path, () => page.toggle(item));
  shape(group, "rect", { class: "head mark", width, height: item.isOpen ? HEAD_HEIGHT : height, rx: 5 });
  shape(group, "text", { x: 8, y: 16 }, titleOf(item));
  if (!item.isOpen) {
    shape(group, "text", { class: "small", x: 8, y: 30 }, subtitleOf(item));
    drawStripes(group, item, width - 16, page);
  }
  if (item.stack) drawStepper(parent, item, { x: x + width - STEPPER_WIDTH, y: y + 3 }, page);
}

// The share of a folded module's ops that each region has.
function drawStripes(group, module, width, page) {
  const places = [...module.places].slice(0, MOST_STRIPES);
  const total = places.reduce((sum, [, count]) => sum + count, 0);
  let x = 8;
  for (const [place, count] of places) {
    shape(group, "rect", { x, y: 34, width: (width * count) / total, height: 6, fill: page.colours.get(place) });
    x += (width * count) / total;
  }
}

function drawStepper(parent, member, { x, y }, page) {
  const members = member.stack.members;
  for (const [at, [step, sign, name]] of [[-1, "\u2039", "previous"], [1, "\u203a", "next"]].entries()) {
    const neighbour = members.at((members.indexOf(member) + step) % members.length);
    const attributes = { class: "step", transform: `translate(${x + 22 * at} ${y})` };
    const group = pressable(parent, attributes, `${name} of ${member.path}`, () => page.step(member, neighbour));
    shape(group, "rect", { width: 20, height: 18, rx: 3 });
    shape(group, "text", { x: 10, y: 13, "text-anchor": "middle" }, sign);
  }
}

function drawLink(lines, labels, { from, to, lanes, crossings }) {
  let path = `M${from.x} ${from.y + from.height}V${from.rankBottom}`;
  let last = from;
  for (const next of [...lanes, to]) {
    const bend = Math.max(RANK_GAP, Math.abs(next.rankTop - last.rankBottom) / 4) * 0.6;
    path += `C${last.x} ${last.rankBottom + bend} ${next.x} ${next.rankTop - bend} ${next.x} ${next.rankTop}`;
    path += `V${next.isLane ? next.rankBottom : next.y}`;
    if (next !== to) last = next;
  }
  const arrow = to.item ? "m-3 -4l3 4l3 -4" : "";
  shape(lines, "path", { class: crossings.size ? "edge crossing" : "edge", d: path + arrow });
  // A crossing is labelled once, in the module that holds both its ends.
  if (!crossings.size || !from.item || !to.item) return;
  const bytes = [...crossings.values()].reduce((sum, size) => sum + size, 0);
  const place = { x: (last.x + to.x) / 2 + 6, y: (last.rankBottom + to.rankTop) / 2 + 4 };
  shape(labels, "text", { class: "bytes", ...place }, formatBytes(bytes));
}

