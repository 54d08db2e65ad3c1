// The camera, the controls, and what is shown first.

const LEAST_SCALE = 0.01;
const MOST_SCALE = 3;
const SMALLEST_READABLE_SCALE = 0.7;
const MARGIN = 16;
// A pointer that moves further than this drags, and does not click.
const CLICK_SLACK = 4;

const { title, report, drawing } = JSON.parse(byId("data").textContent);
const { root, vertices } = buildTree(report, drawing);
const canvas = byId("canvas");
const camera = { x: 0, y: 0, scale: 1 };
const page = {
  colours: regionColours(report.delegates),
  found: new Set(),
  chosen: null,
  placed: new Map(),
  choose(vertex) {
    page.chosen = vertex;
    showDetail(vertex, report);
    draw();
  },
  toggle(module) {
    module.isOpen = !module.isOpen;
    drawInPlace(module, module);
  },
  step(member, neighbour) {
    showMember(member.stack, neighbour);
    drawInPlace(member, neighbour);
  },
};

function moveCamera(x, y, scale = camera.scale) {
  Object.assign(camera, { x, y, scale });
  byId("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

function draw() {
  const focused = canvas.contains(document.activeElement) ? document.activeElement.getAttribute("aria-label") : null;
  byId("scene").replaceChildren();
  page.placed.clear();
  drawBox(byId("scene"), measure(root), { x: 0, y: 0 }, page);
  const buttons = focused === null ? [] : [...canvas.querySelectorAll("[role=button]")];
  buttons.find((button) => button.getAttribute("aria-label") === focused)?.focus({ preventScroll: true });
}

// Draws again, with the top of `after` where that of `before` was.
function drawInPlace(before, after) {
  const old = page.placed.get(before);
  draw();
  const now = page.placed.get(after);
  const shift = old.x + old.width / 2 - (now.x + now.width / 2);
  moveCamera(camera.x + shift * camera.scale, camera.y + (old.y - now.y) * camera.scale);
}

function centreOn(item, scale) {
  const { x, y, width, height } = page.placed.get(item);
  moveCamera(canvas.clientWidth / 2 - (x + width / 2) * scale, canvas.clientHeight / 2 - (y + height / 2) * scale, scale);
}

function fittingScale(item = root) {
  const { width, height } = page.placed.get(item);
  const scale = Math.min((canvas.clientWidth - 2 * MARGIN) / width, (canvas.clientHeight - 2 * MARGIN) / height);
  return Math.max(LEAST_SCALE, Math.min(1, scale));
}

function goTo(vertex) {
  reveal(vertex);
  page.choose(vertex);
  const surroundings = ancestors(vertex).find((item) => fittingScale(item) >= SMALLEST_READABLE_SCALE) ?? vertex;
  centreOn(surroundings, fittingScale(surroundings));
}

function listenForSearch() {
  let found = [];
  byId("search").oninput = () => {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (vertex) => words.every((word) => (vertex.text ??= searchText(vertex)).includes(word));
    found = words.length ? vertices.filter(matches) : [];
    page.found = new Set(found.flatMap(ancestors).flatMap((item) => [item, item.stack]));
    showResults(found, words.length > 0, goTo);
    draw();
  };
  byId("search").onkeydown = (event) => {
    if (event.key === "Enter" && found.length) goTo(found[(found.indexOf(page.chosen) + 1) % found.length]);
  };
}

function listenForGestures() {
  let drag = null;
  canvas.onpointerdown = (event) => (drag = { x: event.clientX, y: event.clientY, from: { ...camera } });
  canvas.onpointermove = (event) => {
    if (!drag || !event.buttons) return;
    const across = event.clientX - drag.x;
    const down = event.clientY - drag.y;
    if (Math.hypot(across, down) > CLICK_SLACK) canvas.setPointerCapture(event.pointerId);
    if (canvas.hasPointerCapture(event.pointerId)) moveCamera(drag.from.x + across, drag.from.y + down);
  };
  canvas.onpointerup = () => (drag = null);
  const wheel = (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return moveCamera(camera.x - event.deltaX, camera.y - event.deltaY);
    const scale = Math.min(MOST_SCALE, Math.max(LEAST_SCALE, camera.scale * Math.exp(-event.deltaY / 300)));
    const bounds = canvas.getBoundingClientRect();
    const x = event.clientX - bounds.left;
    const y = event.clientY - bounds.top;
    moveCamera(x - ((x - camera.x) * scale) / camera.scale, y - ((y - camera.y) * scale) / camera.scale, scale);
  };
  canvas.addEventListener("wheel", wheel, { passive: false });
  byId("fit").onclick = () => centreOn(root, fittingScale());
  byId("fold").onclick = () => {
    foldAll(root);
    draw();
    centreOn(root, fittingScale());
  };
}

// The page opens at the first node that somebody did not take, or else below any modules that only wrap another.
function showFirstView() {
  const passedOver = vertices.filter((vertex) => vertex.node?.reasons.length);
  const first = passedOver.find((vertex) => !vertex.node.delegate) ?? passedOver[0];
  if (first) return goTo(first);
  const modulesOf = (module) => module.children.filter((child) => child.type !== "vertex").map((child) => child.shown ?? child);
  for (let module = root; modulesOf(module).length === 1; module = modulesOf(module)[0]) modulesOf(module)[0].isOpen = true;
  draw();
  centreOn(root, Math.max(fittingScale(), SMALLEST_READABLE_SCALE));
  moveCamera(camera.x, Math.max(camera.y, MARGIN));
}

showHeader(title, report, page.colours);
showNotes(report);
listenForSearch();
listenForGestures();
showFirstView();
