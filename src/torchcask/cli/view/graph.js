// Folds a flat list of boxes into groups, lays out each open group on its own, and draws them.
// Only open groups cost anything, so the size of the whole graph hardly matters.

const MOST_CHILDREN = 64; // more are cut into runs
const MOST_EDGES = 4; // a value with more users is named on them, not drawn to them
const CHARACTER = 7.3, LINE = 15, MARGIN = 14, TITLE = 26;

const clip = (text, most = 44) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const lastPart = (dotted) => dotted.slice(dotted.lastIndexOf(".") + 1);

function svg(tag, attributes, parent) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return parent.appendChild(element);
}

// A group is a run of neighbouring boxes in one module, so groups can never form a cycle.
function fold({ modules, boxes: rows }) {
  const boxes = rows.map(([kind, name, label, type, module, inputs, weights, code, source], at) => (
    { kind, name, label, type, module, inputs, weights, code, source, first: at, last: at, users: [] }));
  const root = { children: [], open: true, path: "", cls: "" };
  let stack = [];
  for (const box of boxes) {
    const chain = [];
    for (let row = box.module; row !== null; row = modules[row][0]) if (modules[row][1]) chain.unshift(row);
    let same = 0;
    while (same < stack.length && stack[same].row === chain[same]) same++;
    stack = stack.slice(0, same);
    for (const row of chain.slice(same)) {
      const group = { row, children: [], path: modules[row][1], cls: lastPart(modules[row][2]) };
      (stack.at(-1) ?? root).children.push(group);
      stack.push(group);
    }
    (stack.at(-1) ?? root).children.push(box);
    box.path = stack.at(-1)?.path ?? "";
    for (const input of box.inputs) boxes[input].users.push(box.first);
  }
  tidy(root);
  return { root, boxes };
}

function tidy(group) {
  group.children.filter((child) => child.children).forEach(tidy);
  // A module of one operation is just that operation.
  group.children = group.children.map((child) => {
    const [only, more] = child.children ?? [];
    return only && !more && !only.children ? Object.assign(only, { alone: true }) : child;
  });
  // Loose operations go into runs first, so that the modules between them stay in view.
  if (group.children.length > MOST_CHILDREN) {
    const stretches = [];
    for (const child of group.children) {
      const last = stretches.at(-1);
      if (child.kind === "node" && last?.[0].kind === "node" && last.length < MOST_CHILDREN) last.push(child);
      else stretches.push([child]);
    }
    group.children = stretches.flatMap((boxes) => (boxes.length > 3 ? [runOf(boxes, group)] : boxes));
  }
  while (group.children.length > MOST_CHILDREN) {
    const runs = [];
    for (let at = 0; at < group.children.length; at += MOST_CHILDREN / 2) {
      runs.push(runOf(group.children.slice(at, at + MOST_CHILDREN / 2), group));
    }
    group.children = runs;
  }
  adopt(group);
}

const runOf = (children, group) => adopt({ children, path: group.path, cls: "", run: true });

function adopt(group) {
  for (const child of group.children) child.parent = group;
  return Object.assign(group, { first: group.children[0]?.first ?? 0, last: group.children.at(-1)?.last ?? 0 });
}

function shortName(item) {
  if (item.run) return `nodes ${item.first} to ${item.last}`;
  const outer = item.parent?.path;
  return outer && item.path.startsWith(outer + ".") ? item.path.slice(outer.length + 1) : item.path;
}

function linesOf(item, boxes) {
  const lines = [];
  if (item.children) {
    const results = boxes.slice(item.first, item.last + 1).filter((box) => box.users.at(-1) > item.last);
    lines.push(["head", `▸ ${shortName(item)}`], ["note", `${item.cls} ${item.last - item.first + 1} nodes`]);
    if (results.at(-1)?.type) lines.push(["", results.at(-1).type]);
  } else {
    lines.push(["head", item.alone ? `${shortName(item)}: ${item.label}` : item.label]);
    if (item.type) lines.push(["", item.type]);
  }
  if (item.named?.length) lines.push(["note", `← ${item.named.join(", ")}`]);
  return lines.map(([style, text]) => [style, clip(text)]);
}

// The edges between a group's children. Values from outside come in at ports.
function wire(group, boxes) {
  const owner = (at) => group.children.find((child) => child.first <= at && at <= child.last);
  const users = new Map();
  for (const child of group.children) {
    child.named = [];
    for (const box of boxes.slice(child.first, child.last + 1)) {
      for (const input of box.inputs.filter((at) => at < child.first)) {
        users.set(input, (users.get(input) ?? new Set()).add(child));
      }
    }
  }
  const ports = [], edges = [];
  for (const [input, targets] of users) {
    const box = boxes[input];
    // Sizes are used everywhere, and their edges would hide those of the data.
    const isSize = box.type.startsWith("int ");
    let source = owner(input);
    if (!source && !isSize) ports.push(source = { kind: "port", label: box.name, type: box.type, box });
    [...targets].forEach((target, at) => {
      if (source && (at === 0 || (targets.size <= MOST_EDGES && !isSize))) edges.push([source, target]);
      else target.named.push(isSize ? box.type.slice(4) : box.name);
    });
  }
  return { ports, edges };
}

function layOut(group, boxes) {
  if (group.plan) return;
  const { ports, edges } = (group.wiring ??= wire(group, boxes));
  const items = [...ports, ...group.children];
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 18, ranksep: 26, edgesep: 10 });
  items.forEach((item, at) => {
    item.key = String(at);
    if (item.open) {
      layOut(item, boxes);
      const titleWidth = (clip(`${shortName(item)} ${item.cls}`).length + 3) * CHARACTER;
      item.size = { width: Math.max(item.plan.width, titleWidth) + 2 * MARGIN, height: item.plan.height + MARGIN + TITLE };
    } else {
      item.lines = linesOf(item, boxes);
      const longest = Math.max(...item.lines.map(([, text]) => text.length));
      item.size = { width: longest * CHARACTER + 20, height: item.lines.length * LINE + 10 };
    }
    graph.setNode(item.key, item.size);
  });
  for (const [source, target] of edges) graph.setEdge(source.key, target.key, {});
  if (items.length) dagre.layout(graph);
  const { width = 0, height = 0 } = graph.graph();
  group.plan = { width, height, items, paths: graph.edges().map((edge) => graph.edge(edge).points) };
}

function setOpen(group, open) {
  group.open = open;
  for (let outer = group.parent; outer; outer = outer.parent) outer.plan = null;
}

function curve(points, x, y) {
  const at = (point) => `${point.x + x} ${point.y + y}`;
  const middle = (one, other) => ({ x: (one.x + other.x) / 2, y: (one.y + other.y) / 2 });
  const bends = points.slice(1, -1).map((point, i) => `Q${at(point)} ${at(middle(point, points[i + 2]))}`);
  return `M${at(points[0])}${bends.join("")}L${at(points.at(-1))}`;
}

// Draws a group's insides with their corner at x, y, and leaves each item's place in `item.at`.
function draw(group, x, y, scene, onClick) {
  for (const item of group.plan.items) {
    const { width, height } = item.size;
    const left = x + item.size.x - width / 2, top = y + item.size.y - height / 2;
    const style = item.children ? (item.open ? "group open" : "group") : item.weights?.length ? "node weighted" : item.kind;
    item.at = { x: left + width / 2, y: top };
    item.element = svg("g", { class: style }, scene);
    svg("rect", { x: left, y: top, width, height, rx: 6 }, item.element).addEventListener("click", () => onClick(item));
    const lines = item.open ? [["head", clip(`▾ ${shortName(item)} ${item.cls}`, 46)]] : item.lines;
    lines.forEach(([style, text], row) => {
      svg("text", { class: style, x: item.at.x, y: top + 16 + row * LINE }, item.element).textContent = text;
    });
    if (item.open) draw(item, item.at.x - item.plan.width / 2, top + TITLE, scene, onClick);
  }
  for (const points of group.plan.paths) svg("path", { class: "edge", d: curve(points, x, y) }, scene);
}
