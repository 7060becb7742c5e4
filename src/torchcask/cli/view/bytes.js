// A treemap of the weights by module. A click goes one level in.

function html(tag, text, parent, onClick) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (onClick) element.addEventListener("click", onClick);
  return element;
}

function byteSize(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${(count / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function byteTree(weights) {
  const root = { name: "all", size: 0, parts: new Map() };
  for (const [name, size, type] of weights) {
    let node = root;
    root.size += size;
    for (const part of name.split(".")) {
      if (!node.parts.has(part)) node.parts.set(part, { name: part, size: 0, parts: new Map(), parent: node });
      node = node.parts.get(part);
      node.size += size;
    }
    Object.assign(node, { type, weight: name });
  }
  return root;
}

const filled = (node) => [...node.parts.values()].filter((part) => part.size);

// Cuts the longer side where the sizes come nearest to half, again and again.
function* tiles(nodes, x, y, width, height) {
  if (nodes.length < 2) return yield* nodes.map((node) => [node, x, y, width, height]);
  const total = nodes.reduce((sum, node) => sum + node.size, 0);
  let count = 1, sum = nodes[0].size;
  while (count < nodes.length - 1 && sum + nodes[count].size / 2 < total / 2) sum += nodes[count++].size;
  const share = sum / total, wide = width > height;
  const [w, h] = wide ? [width * share, height] : [width, height * share];
  yield* tiles(nodes.slice(0, count), x, y, w, h);
  yield* wide ? tiles(nodes.slice(count), x + w, y, width - w, h) : tiles(nodes.slice(count), x, y + h, w, height - h);
}

// The tiles of a node's parts, in per cent. A large one is cut up in turn, and a speck is left out.
function* pieces(node, prefix, ...area) {
  for (const [part, x, y, width, height] of tiles(filled(node), ...area)) {
    if (part.parts.size && width * height > 2000) yield* pieces(part, `${prefix}${part.name}.`, x, y, width, height);
    else if (Math.min(width, height) > 0.3) yield [part, prefix + part.name, x, y, width, height];
  }
}

function showBytes(node, onWeight) {
  while (filled(node).length === 1 && filled(node)[0].parts.size) node = filled(node)[0];
  const trail = document.getElementById("trail"), map = document.getElementById("bytes");
  trail.replaceChildren();
  map.replaceChildren();
  const path = [];
  for (let outer = node; outer; outer = outer.parent) path.unshift(outer);
  for (const step of path) html("button", `${step.name} ${byteSize(step.size)}`, trail, () => showBytes(step, onWeight));
  const hues = new Map(); // the parts of one module share a colour
  for (const [part, name, x, y, width, height] of pieces(node, "", 0, 0, 100, 100)) {
    if (!hues.has(part.parent)) hues.set(part.parent, (210 + hues.size * 47) % 360);
    const label = width > 3 * name.length ? name : name.split(".").slice(width > 30 ? -2 : -1).join(".");
    const tile = html("div", width > 8 && height > 9 ? `${label}\n${byteSize(part.size)}` : "", map, () => (
      part.weight ? onWeight(part.weight) : showBytes(part, onWeight)));
    tile.title = `${name} ${byteSize(part.size)} ${part.type ?? ""}`;
    const background = `hsl(${hues.get(part.parent)} 65% 80%)`;
    Object.assign(tile.style, { left: `${x}%`, top: `${y}%`, width: `${width}%`, height: `${height}%`, background });
  }
}
