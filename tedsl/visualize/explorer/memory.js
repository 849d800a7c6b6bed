// The memory plan: in each home, every buffer as a box of its offsets against the stages it lives for.

const LETTER = 6.2;

/** The names without the start that they all share, such as `/features/`. */
function withoutCommonStart(names) {
  let start = names.length > 1 ? (names[0].match(/^.*[/.]/s)?.[0] ?? "") : "";
  while (start && !names.every((name) => name.startsWith(start) && name !== start))
    start = start.slice(0, -1).match(/^.*[/.]/s)?.[0] ?? "";
  return names.map((name) => name.slice(start.length));
}

/** Each buffer's stages as columns. Two that share bytes in a stage each get half of it. */
function columnsOf(buffers) {
  const endings = Map.groupBy(buffers, (each) => each.last);
  const columns = new Map(buffers.map((each) => [each, [each.first, each.last + 1]]));
  for (const later of buffers) {
    for (const earlier of endings.get(later.first) ?? []) {
      const shares =
        earlier.offset < later.offset + later.bytes && later.offset < earlier.offset + earlier.bytes;
      if (shares && earlier.first < later.first)
        columns.get(earlier)[1] = columns.get(later)[0] = later.first + 0.5;
    }
  }
  return columns;
}

/** Labels that never overprint: a box has its name if that fits, or else its number if that does. */
function boxLabels(boxes, names) {
  const taken = [];
  const isFree = (x, y, half) =>
    taken.every((each) => Math.abs(each.x - x) >= each.half + half || Math.abs(each.y - y) >= 11);
  return boxes.map((box, at) => {
    const room = Math.floor((box.width - 4) / LETTER);
    const full = `${at + 1} ${names[at]}`;
    const text = full.length <= room ? full : String(at + 1);
    const [x, y] = [box.x + box.width / 2, box.y + box.height / 2 + 3.5];
    const half = (text.length * LETTER) / 2 + 1;
    if (text.length > room || !isFree(x, y, half)) return null;
    taken.push({ x, y, half });
    // A thin box is smaller than its label, which then brings a background of its own.
    const chip = { x: x - half, y: y - 9, width: 2 * half, height: 11, rx: 2, fill: box.fill };
    return [
      box.height < 11 && svg("rect", { ...chip, "pointer-events": "none" }),
      svg("text", { class: "rank", x, y, "text-anchor": "middle" }, text),
    ];
  });
}

function homeChart(home, plan, width) {
  const [left, top] = [58, 18];
  const stages = withoutCommonStart(plan.stages);
  const isArena = home.title === "workspace";
  const extent = Math.max(1, ...home.buffers.map((each) => each.offset + each.bytes));
  const height = isArena ? 260 : 90;
  const column = (width - left - 2) / stages.length;
  const y = (offset) => top + height * (1 - offset / extent);
  const isNamed = column >= 16;
  const upright = stages.every((name) => name.length * LETTER < column - 4);
  const columns = columnsOf(home.buffers);
  const boxes = home.buffers.map((each, at) => ({
    x: left + columns.get(each)[0] * column,
    y: Math.min(y(each.offset + each.bytes), top + height - 3),
    width: Math.max((columns.get(each)[1] - columns.get(each)[0]) * column, 2),
    height: Math.max((height * each.bytes) / extent, 3),
    fill: shade(at, 0.5),
  }));
  const shapes = home.buffers.map((each, at) => {
    const life = `live from ${plan.stages[each.first]} to ${plan.stages[each.last]}`;
    const about = `${each.name}: ${figure(each.bytes)} bytes at offset ${figure(each.offset)}, ${life}`;
    return svg("rect", { class: "buffer", ...boxes[at], rx: 2 }, svg("title", {}, about));
  });
  const stageLabel = (name, at) => {
    const [x, below] = [left + (at + 0.5) * column, top + height + 13];
    const level = (text) => svg("text", { x, y: below, "text-anchor": "middle" }, text);
    if (!isNamed) return at % Math.ceil(30 / column) === 0 && level(at);
    const slanted = { transform: `translate(${x + 3} ${below - 3}) rotate(-50)` };
    return upright
      ? level(name)
      : svg("text", { ...slanted, "text-anchor": "end" }, shortened(name, 16));
  };
  const peak = left + plan.peak * column;
  const bound = y(plan.totals["lower bound"]);
  const tick = (part) =>
    svg("text", { x: left - 5, y: y(extent * part) + 3.5, "text-anchor": "end" }, inBytes(extent * part));
  const chart = svg(
    "svg",
    {
      class: "memory",
      role: "img",
      "aria-label": `The buffers in ${home.title}`,
      width,
      height: top + height + (isNamed && !upright ? 94 : 20),
    },
    svg("rect", { class: "frame", x: left, y: top, width: width - left - 2, height }),
    isArena && [
      svg("rect", { class: "peak", x: peak, y: top, width: Math.max(column, 2), height }),
      svg(
        "text",
        { class: "peak-label", x: peak + column / 2 + 3, y: top - 5, "text-anchor": "end" },
        "peak ▾",
      ),
    ],
    [0, 0.5, 1].map(tick),
    // Small buffers are drawn last, so that none is hidden.
    shapes.map((_, at) => at).sort((a, b) => boxes[b].height - boxes[a].height).map((at) => shapes[at]),
    isArena && svg("line", { class: "bound", x1: left, x2: width - 2, y1: bound, y2: bound }),
    boxLabels(boxes, withoutCommonStart(home.buffers.map((each) => each.name))),
    stages.map(stageLabel),
  );
  return [chart, bufferTable(home.buffers, plan.stages, shapes)];
}

function bufferTable(buffers, stages, shapes) {
  const row = (each, at) => {
    const point = (isOver) => () => shapes[at].classList.toggle("pointed", isOver);
    return html(
      "tr",
      { onmouseenter: point(true), onmouseleave: point(false) },
      html("td", {}, html("span", { class: "swatch", style: `background: ${shade(at, 0.5)}` }, at + 1)),
      html("td", {}, each.name),
      html("td", {}, figure(each.bytes)),
      html("td", {}, figure(each.offset)),
      html("td", { title: `${stages[each.first]} to ${stages[each.last]}` }, `${each.first}–${each.last}`),
    );
  };
  return table("buffers", ["", "buffer", "bytes", "offset", "stages"], buffers.map(row));
}

function table(name, heads, rows) {
  const head = html("tr", {}, heads.map((each) => html("th", {}, each)));
  return html("table", { class: name }, head, rows);
}

function memoryPicture(view) {
  const plan = trace.memory;
  if (!plan) return note("The schedule was refused before its memory was planned.");
  const total = ([name, bytes]) =>
    html("div", {}, html("b", {}, figure(bytes)), html("span", {}, name));
  const views = plan.views.map((pair) => html("tr", {}, pair.map((name) => html("td", {}, name))));
  return [
    html("h2", {}, "The final plan, in bytes"),
    html("div", { class: "totals" }, Object.entries(plan.totals).map(total)),
    plan.homes.length
      ? note(
          "Offset upward, stages in order across. Where a box turns into another, the stage works in place.",
          plan.totals.arena > 0 &&
            ` The dashed line is the lower bound: what is live at the peak, in ${plan.stages[plan.peak]}.`,
        )
      : note("There are no intermediate buffers."),
    plan.homes.map((home) => [html("h2", {}, home.title), homeChart(home, plan, view.width)]),
    views.length > 0 && [
      html("h2", {}, "Views, which take no memory"),
      table("views", ["view", "lives in"], views),
    ],
    plan.at.length > 0 && note(`Drawn at ${plan.at.join(", ")}.`),
  ];
}
