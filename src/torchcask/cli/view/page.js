// The page: moving about, choosing, and searching. Text from the file is only ever `textContent`.

const MOST_RESULTS = 100;
const data = JSON.parse(document.getElementById("data").textContent);
const [canvas, scene, details, results, search, graphs] = (
  ["canvas", "scene", "details", "results", "search", "graphs"].map((id) => document.getElementById(id)));
const weights = new Map(data.weights.map(([name, , type, tied]) => [name, type + (tied ? `, tied to ${tied}` : "")]));
const camera = { x: 0, y: 0, zoom: 1 };
let current, chosen, dragged = 0;

function look(change) {
  Object.assign(camera, change);
  scene.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.zoom})`);
}

function redraw() {
  layOut(current.root, current.boxes);
  scene.replaceChildren();
  draw(current.root, 0, 0, scene, click);
  chosen?.element?.classList.add("chosen");
}

function fit(least = 0.02) {
  const { width, height } = canvas.getBoundingClientRect(), plan = current.root.plan;
  const zoom = Math.max(Math.min((width - 40) / plan.width, (height - 40) / plan.height, 1.2), least);
  look({ zoom, x: (width - plan.width * zoom) / 2, y: 20 });
}

function click(item) {
  if (dragged > 4) return;
  if (!item.children) return item.box ? reveal(item.box) : choose(item);
  const before = item.at;
  setOpen(item, !item.open);
  redraw();
  // What was clicked stays under the pointer.
  look({ x: camera.x + (before.x - item.at.x) * camera.zoom, y: camera.y + (before.y - item.at.y) * camera.zoom });
}

function choose(box) {
  chosen?.element?.classList.remove("chosen");
  chosen = box;
  box.element.classList.add("chosen");
  details.replaceChildren();
  html("h2", box.name, details);
  const listed = box.weights.map((name) => `${name}: ${weights.get(name) ?? ""}`).join("\n");
  for (const [label, text] of [["call", box.code], ["result", box.type], ["module", box.path], ["weights", listed], ["source", box.source]]) {
    if (!text) continue;
    html("div", label, details).className = "label";
    html("pre", text, details);
  }
  for (const [label, others] of [["inputs", box.inputs], ["used by", box.users]]) {
    if (others.length) html("div", label, details).className = "label";
    for (const other of others.slice(0, MOST_RESULTS).map((at) => current.boxes[at])) {
      html("button", `${other.name}  ${other.type}`, details, () => reveal(other));
    }
  }
}

function reveal(box) {
  for (let group = box.parent; group.parent; group = group.parent) if (!group.open) setOpen(group, true);
  redraw();
  choose(box);
  const { width, height } = canvas.getBoundingClientRect(), zoom = Math.max(camera.zoom, 0.9);
  look({ zoom, x: width / 2 - box.at.x * zoom, y: height / 2 - box.at.y * zoom });
}

function find() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = current.boxes.filter((box) => {
    const text = [box.name, box.label, box.path, box.type, ...box.weights].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  results.hidden = !words.length;
  results.replaceChildren();
  html("h2", `${found.length} found`, results);
  for (const box of found.slice(0, MOST_RESULTS)) html("button", `${box.name}  ${box.path}`, results, () => reveal(box));
  return words.length ? found : [];
}

function show() {
  current = fold(data.graphs[graphs.selectedIndex] ?? { modules: [], boxes: [] });
  chosen = null;
  // Open the way down to where the model divides, so that the first view says something.
  for (let group = current.root, shown = 0; group; ) {
    group.open = true;
    shown += group.children.length;
    const size = (item) => item.last - item.first + 1, whole = size(current.root);
    group = shown < 24 && group.children.find((child) => child.children && size(child) > whole / 2);
  }
  redraw();
  fit(0.75);
  details.replaceChildren();
  html("h2", "Signature", details);
  html("pre", data.signature.filter((line) => !line.startsWith("  guard")).map((line) => line.trim()).join("\n"), details);
  find();
}

canvas.addEventListener("pointerdown", () => { dragged = 0; });
canvas.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
  if (!buttons) return;
  dragged += Math.abs(movementX) + Math.abs(movementY);
  look({ x: camera.x + movementX, y: camera.y + movementY });
});
// The wheel scrolls. With Ctrl, as in a pinch, it zooms.
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  if (!event.ctrlKey && !event.metaKey) return look({ x: camera.x - event.deltaX, y: camera.y - event.deltaY });
  const corner = canvas.getBoundingClientRect(), x = event.clientX - corner.left, y = event.clientY - corner.top;
  const zoom = Math.min(Math.max(camera.zoom * Math.exp(-event.deltaY / 400), 0.02), 3), ratio = zoom / camera.zoom;
  look({ zoom, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio });
}, { passive: false });
search.addEventListener("input", find);
search.addEventListener("keydown", ({ key }) => {
  const found = key === "Enter" ? find() : [];
  if (found.length) reveal(found[(found.indexOf(chosen) + 1) % found.length]);
});
graphs.addEventListener("change", show);
document.getElementById("fit").addEventListener("click", () => fit());
document.getElementById("fold").addEventListener("click", show);

document.title = document.getElementById("title").textContent = data.title;
document.getElementById("about").textContent = data.about;
for (const { name } of data.graphs) html("option", name, graphs);
show();
showBytes(byteTree(data.weights), (name) => { search.value = name; find(); });
