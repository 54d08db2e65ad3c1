// Lays out the children of an open module in ranks, top to bottom. Only what is unfolded is laid out.

const CHARACTER = 7.3;
const VERTEX_HEIGHT = 22;
const CARD_HEIGHT = 44;
const HEAD_HEIGHT = 24;
const STEPPER_WIDTH = 46;
const RANK_GAP = 22;
const SIDE_GAP = 14;
const PADDING = 12;
const LONGEST_LABEL = 44;
// A longer link is one curve, and reserves no lane in the ranks that it passes.
const LONGEST_LANE = 200;
const SWEEPS = 4;

function shortened(text) {
  return text.length > LONGEST_LABEL ? `\u2026${text.slice(1 - LONGEST_LABEL)}` : text;
}

function titleOf(module) {
  const stack = module.stack;
  const count = stack ? `  (${stack.members.indexOf(module) + 1} of ${stack.members.length} alike)` : "";
  return `${module.isOpen ? "\u25be" : "\u25b8"} ${shortened(module.label)}${count}`;
}

function subtitleOf(module) {
  const ops = [...module.places.values()].reduce((sum, count) => sum + count, 0);
  const left = module.places.has(null) ? `, ${module.places.get(null)} left` : "";
  return `${shortened(module.className.split(".").pop())}, ${ops} op${ops === 1 ? "" : "s"}${left}`;
}

// A box has a size and, if it is an open module, the placed boxes and routed links in it.
function measure(item) {
  if (item.type === "stack") return measure(item.shown);
  if (item.type === "vertex") {
    return { item, width: shortened(item.label).length * CHARACTER + 16, height: VERTEX_HEIGHT };
  }
  const titleWidth = item.parent ? titleOf(item).length * CHARACTER + 16 + (item.stack ? STEPPER_WIDTH : 0) : 0;
  if (!item.isOpen) return { item, width: Math.max(titleWidth, subtitleOf(item).length * 6.1 + 16), height: CARD_HEIGHT };
  return layOut(item, titleWidth);
}

function layOut(module, leastWidth) {
  const port = () => ({ width: 0, height: 0 });
  const boxes = new Map([["in", port()], ...module.children.map((child) => [child, measure(child)]), ["out", port()]]);
  const links = [...(module.links?.values() ?? [])].flatMap((targets) => [...targets.values()])
    .map((link) => ({ ...link, from: boxes.get(link.from), to: boxes.get(link.to) }));
  const all = [...boxes.values()];
  for (const box of all) Object.assign(box, { above: [], below: [] });
  assignRanks(all, links);
  const ranks = Array.from({ length: all.at(-1).rank + 1 }, () => []);
  for (const box of all) ranks[box.rank].push(box);
  reserveLanes(links, ranks);
  orderRanks(ranks);
  const width = placeAcross(ranks, leastWidth);
  let y = module.parent ? HEAD_HEIGHT : 0;
  for (const rank of ranks) {
    const height = rank.reduce((most, box) => Math.max(most, box.height), 0);
    for (const box of rank) {
      if (box.isLane) box.height = height;
      Object.assign(box, { y: y + (height - box.height) / 2, rankTop: y, rankBottom: y + height });
    }
    y += height + RANK_GAP;
  }
  return { item: module, width, height: y - RANK_GAP, boxes: all.slice(1, -1), links };
}

// Folded modules can depend on each other both ways. The links that close a cycle are left out of the ranking.
function assignRanks(boxes, links) {
  const sources = new Map(boxes.map((box) => [box, []]));
  for (const link of links) sources.get(link.to).push(link.from);
  const seen = new Set();
  const finished = [];
  for (const start of boxes) {
    const path = seen.has(start) ? [] : [{ box: start, next: 0 }];
    seen.add(start);
    while (path.length) {
      const step = path.at(-1);
      const source = sources.get(step.box)[step.next++];
      if (source === undefined) {
        path.pop();
        const least = step.box === boxes[0] ? 0 : 1;
        step.box.rank = sources.get(step.box).reduce((rank, from) => Math.max(rank, (from.rank ?? -1) + 1), least);
        finished.push(step.box);
      } else if (!seen.has(source)) {
        seen.add(source);
        path.push({ box: source, next: 0 });
      }
    }
  }
  boxes.at(-1).rank = 1 + boxes.slice(0, -1).reduce((most, box) => Math.max(most, box.rank), 0);
  // What only prepares a later op, such as a mask or a weight's conversion, moves down to it.
  const readers = new Map(boxes.map((box) => [box, []]));
  for (const link of links) if (link.to.rank > link.from.rank) readers.get(link.from).push(link.to);
  for (const box of finished.reverse().filter((box) => box.item && readers.get(box).length)) {
    box.rank = readers.get(box).reduce((least, reader) => Math.min(least, reader.rank), Infinity) - 1;
  }
}

// The links from one box share a lane through the ranks that they pass.
function reserveLanes(links, ranks) {
  const join = (upper, lower) => {
    upper.below.push(lower);
    lower.above.push(upper);
  };
  for (const link of links) {
    const span = link.to.rank - link.from.rank;
    link.lanes = [];
    if (span < 1 || span > LONGEST_LANE) continue;
    const lanes = (link.from.lanes ??= []);
    while (lanes.length < span - 1) {
      const lane = { isLane: true, width: 0, height: 0, above: [], below: [] };
      join(lanes.at(-1) ?? link.from, lane);
      lanes.push(lane);
      ranks[link.from.rank + lanes.length].push(lane);
    }
    link.lanes = lanes.slice(0, span - 1);
    join(link.lanes.at(-1) ?? link.from, link.to);
  }
}

function mean(values, otherwise) {
  return values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : otherwise;
}

// Each sweep goes down the ranks looking above, then up them looking below.
function sweep(ranks, visit) {
  for (let round = 0; round < SWEEPS; round++) {
    for (const rank of ranks) visit(rank, "above");
    for (const rank of ranks.toReversed()) visit(rank, "below");
  }
}

// Fewer links cross if each box is near the middle of its neighbours.
function orderRanks(ranks) {
  const number = (rank) => rank.forEach((box, position) => (box.position = (position + 0.5) / rank.length));
  ranks.forEach(number);
  sweep(ranks, (rank, side) => {
    for (const box of rank) box.wanted = mean(box[side].map((other) => other.position), box.position);
    number(rank.sort((a, b) => a.wanted - b.wanted));
  });
}

// Gives each box its centre `x`, and returns the width of them all.
function placeAcross(ranks, leastWidth) {
  const boxes = ranks.flat();
  for (const box of boxes) box.x = 0;
  sweep(ranks, (rank, side) => {
    // Boxes follow boxes rather than lanes, so that the main path runs straight.
    const guides = (box) => (!box.isLane && box[side].some((other) => !other.isLane) ? box[side].filter((other) => !other.isLane) : box[side]);
    pack(rank, rank.map((box) => mean(guides(box).map((other) => other.x), box.x)));
  });
  const left = boxes.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  const right = boxes.reduce((most, box) => Math.max(most, box.x + box.width / 2), -Infinity);
  const width = Math.max(right - left + 2 * PADDING, leastWidth);
  for (const box of boxes) box.x += (width - left - right) / 2;
  for (const port of [ranks[0][0], ranks.at(-1)[0]]) port.x = width / 2;
  return width;
}

// The centres nearest to those wanted at which no boxes overlap. Neighbours that would are moved as one block.
function pack(rank, wanted) {
  const blocks = [];
  let offset = 0;
  rank.forEach((box, at) => {
    if (at > 0) offset += (rank[at - 1].width + box.width) / 2 + SIDE_GAP;
    const weight = box.isLane ? 0.01 : 1;
    let block = { members: [{ box, offset }], sum: weight * (wanted[at] - offset), weight };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).weight > block.sum / block.weight) {
      const before = blocks.pop();
      for (const member of block.members) before.members.push(member);
      block = { members: before.members, sum: before.sum + block.sum, weight: before.weight + block.weight };
    }
    blocks.push(block);
  });
  for (const { members, sum, weight } of blocks) {
    for (const member of members) member.box.x = sum / weight + member.offset;
  }
}

