// The stage graph, in layers from the inputs down. An edge that passes a layer has a slot in it.

const NODE = { width: 176, height: 50, across: 14, down: 26, slot: 8 };

function layered(stages) {
  const nodes = new Map([...stages].map(([name, node]) => [name, { ...node, name, readers: [] }]));
  for (const node of nodes.values()) {
    node.sources = node.reads.map((name) => nodes.get(name)).filter(Boolean);
    for (const source of node.sources) source.readers.push(node);
  }
  const order = [...nodes.values()].filter((node) => node.sources.length === 0);
  for (const node of order) {
    node.layer = Math.max(-1, ...node.sources.map((source) => source.layer)) + 1;
    for (const reader of node.readers) {
      reader.ready = (reader.ready ?? 0) + 1;
      if (reader.ready === reader.sources.length) order.push(reader);
    }
  }
  // Weights and their packing belong just above the stage that reads them.
  for (const node of order.toReversed()) {
    if (node.readers.length)
      node.layer = Math.min(...node.readers.map((reader) => reader.layer)) - 1;
  }
  const layers = [];
  const edges = [];
  const place = (item) => (layers[item.layer] ??= []).push(item) && item;
  for (const node of order) Object.assign(place(node), { width: NODE.width, below: [] });
  for (const node of order) {
    const slots = [];
    for (const reader of node.readers) {
      while (node.layer + slots.length + 1 < reader.layer) {
        const slot = place({ layer: node.layer + slots.length + 1, width: NODE.slot, below: [] });
        (slots.at(-1) ?? node).below.push(slot);
        slots.push(slot);
      }
      const path = [node, ...slots.slice(0, reader.layer - node.layer - 1), reader];
      path.at(-2).below.push(reader);
      edges.push(path);
    }
  }
  for (const layer of layers.toReversed()) {
    const pull = (item) =>
      item.below.reduce((sum, each) => sum + each.x, 0) / (item.below.length || 1);
    layer.sort((a, b) => pull(a) - pull(b) || a.width - b.width);
    let x = -layer.reduce((sum, item) => sum + item.width + NODE.across, -NODE.across) / 2;
    for (const item of layer) {
      Object.assign(item, { x: x + item.width / 2, y: item.layer * (NODE.height + NODE.down) });
      x += item.width + NODE.across;
    }
  }
  return { nodes: order, edges, layers };
}

function graphPicture(view) {
  const { nodes, edges, layers } = layered(view.stages);
  const names = [...view.stages.keys()];
  const short = new Map(apart(names, 24).map((name, at) => [names[at], name]));
  const half = Math.max(0, ...layers.flat().map((item) => item.x + item.width / 2)) + 2;
  const height = layers.length * (NODE.height + NODE.down) - NODE.down + 4;
  const edge = (path) => {
    const reader = path.at(-1);
    const end = reader.x + Math.max(-40, Math.min(40, (path.at(-2).x - reader.x) / 4));
    const curves = path.slice(1).map((item, at) => {
      const [x, middle] = [item === reader ? end : item.x, item.y - NODE.down / 2];
      const rest = item === reader ? "" : `v${NODE.height + 5}`;
      return `C${path[at].x} ${middle} ${x} ${middle - 5} ${x} ${item.y - 5}${rest}`;
    });
    return [
      svg("path", {
        class: "edge",
        d: `M${path[0].x} ${path[0].y + NODE.height}${curves.join("")}`,
      }),
      svg("path", { class: "arrow", d: `M${end} ${reader.y}l-4 -6h8z` }),
    ];
  };
  const box = (node) => {
    const role =
      node.role === "attached"
        ? `in ${node.host}`
        : node.role === "root"
          ? "at the root"
          : node.role;
    const text = (y, name, words, length) =>
      svg("text", { y, class: name, "text-anchor": "middle" }, clipped(words, length));
    return svg(
      "g",
      {
        class: `node ${node.role} ${node.name === view.stage ? "current" : ""}`,
        transform: `translate(${node.x} ${node.y})`,
        ...(node.space !== undefined &&
          pressable(() => view.choose({ pinned: node.name, axes: null, tab: "Order" }))),
      },
      svg("title", {}, `${node.name}: ${node.type}, ${role}`),
      svg("rect", { x: -NODE.width / 2, width: NODE.width, height: NODE.height, rx: 7 }),
      text(16, "label", short.get(node.name), 24),
      text(30, "type", node.type.replaceAll(", ", ","), 28),
      text(43, "role", role, 28),
    );
  };
  const scale = Math.max(Math.min(view.width / (2 * half), 1), 0.7);
  const size = {
    width: 2 * half * scale,
    height: height * scale,
    viewBox: `${-half} -2 ${2 * half} ${height}`,
  };
  return svg("svg", { class: "graph", role: "group", ...size }, edges.map(edge), nodes.map(box));
}
