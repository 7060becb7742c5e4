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

function whereItDivides(node) {
  while (filled(node).length === 1 && filled(node)[0].parts.size) node = filled(node)[0];
  return node;
}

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

function showBytes(node, onWeight) {
  node = whereItDivides(node);
  const trail = document.getElementById("trail"), map = document.getElementById("bytes");
  trail.replaceChildren();
  map.replaceChildren();
  const path = [];
  for (let outer = node; outer; outer = outer.parent) path.unshift(outer);
  for (const step of path) html("button", `${step.name} ${byteSize(step.size)}`, trail, () => showBytes(step, onWeight));
  filled(node).forEach((part, at) => { part.hue = (210 + at * 47) % 360; });
  // Two levels at once: the parts of one module share a colour.
  for (const [part, ...place] of tiles(filled(node), 0, 0, 100, 100)) {
    const branch = whereItDivides(part), isRoomy = place[2] * place[3] > 600;
    const inner = filled(branch).length > 1 && isRoomy ? tiles(filled(branch), ...place) : [[part, ...place]];
    for (const [shown, x, y, width, height] of inner) {
      const name = shown === part ? part.name : `${branch.name}.${shown.name}`;
      const tile = html("div", width > 8 && height > 5 ? `${name}\n${byteSize(shown.size)}` : "", map, () => (
        shown.weight ? onWeight(shown.weight) : showBytes(shown, onWeight)));
      tile.title = `${name} ${byteSize(shown.size)} ${shown.type ?? ""}`;
      Object.assign(tile.style, { left: `${x}%`, top: `${y}%`, width: `${width}%`, height: `${height}%`, background: `hsl(${part.hue} 65% 80%)` });
    }
  }
}
