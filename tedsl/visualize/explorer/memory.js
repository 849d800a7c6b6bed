// The memory plan: in each home, every buffer as a box of its offsets against the stages it lives for.

function homeChart(home, stages, width, bound) {
  const [left, top] = [58, 8];
  const extent = Math.max(1, ...home.buffers.map((each) => each.offset + each.bytes));
  const height = bound === undefined ? 90 : 260;
  const column = (width - left - 2) / stages.length;
  const y = (offset) => top + height * (1 - offset / extent);
  const isNamed = column >= 13;
  const upright = stages.every((name) => name.length * 6.2 < column - 4);
  const buffer = (each, at) => {
    const box = {
      x: left + each.first * column,
      y: y(each.offset + each.bytes),
      width: (each.last - each.first + 1) * column,
      height: Math.max((height * each.bytes) / extent, 2),
    };
    const life =
      each.first === each.last
        ? `in ${stages[each.first]}`
        : `from ${stages[each.first]} to ${stages[each.last]}`;
    const about = `${each.name}: ${figure(each.bytes)} bytes at offset ${figure(each.offset)}, live ${life}`;
    const room = Math.floor(box.width / 6.2);
    const middle = {
      x: box.x + box.width / 2,
      y: box.y + box.height / 2 + 3.5,
      "text-anchor": "middle",
    };
    return [
      svg(
        "rect",
        { class: "buffer", ...box, rx: 2, fill: shade(at, 0.5) },
        svg("title", {}, about),
      ),
      room > 2 &&
        box.height > 11 &&
        svg("text", { class: "rank", ...middle }, clipped(each.name, room)),
    ];
  };
  const stageLabel = (name, at) => {
    const [x, below] = [left + (at + 0.5) * column, top + height + 13];
    if (!isNamed)
      return (
        at % Math.ceil(30 / column) === 0 &&
        svg("text", { x, y: below, "text-anchor": "middle" }, at)
      );
    if (upright) return svg("text", { x, y: below, "text-anchor": "middle" }, name);
    return svg(
      "text",
      { transform: `translate(${x + 3} ${below - 3}) rotate(-45)`, "text-anchor": "end" },
      clipped(name, 14),
    );
  };
  const [boxes, names] = [0, 1].map((part) =>
    home.buffers.map((each, at) => buffer(each, at)[part]),
  );
  return svg(
    "svg",
    { class: "memory", role: "img", width, height: top + height + (isNamed && !upright ? 78 : 20) },
    svg("rect", { class: "frame", x: left, y: top, width: width - left - 2, height }),
    [0, 0.5, 1].map((part) =>
      svg(
        "text",
        { x: left - 5, y: y(extent * part) + 3.5, "text-anchor": "end" },
        inBytes(extent * part),
      ),
    ),
    boxes,
    names,
    bound !== undefined &&
      svg("line", { class: "bound", x1: left, x2: width - 2, y1: y(bound), y2: y(bound) }),
    stages.map(stageLabel),
  );
}

function memoryPicture(view) {
  const plan = trace.memory;
  if (!plan) return note("The schedule was refused before its memory was planned.");
  const total = ([name, bytes]) =>
    html("div", {}, html("b", {}, figure(bytes)), html("span", {}, name));
  const chart = (home) => {
    const bound = home.title === "workspace" ? plan.totals["lower bound"] : undefined;
    return [html("h2", {}, home.title), homeChart(home, plan.stages, view.width, bound)];
  };
  return [
    html("h2", {}, "The final plan, in bytes"),
    html("div", { class: "totals" }, Object.entries(plan.totals).map(total)),
    plan.homes.map(chart),
    plan.homes.length
      ? note(
          "Offset upward, stages in order across. Boxes that overlap are computed in place. The dashed line is the lower bound.",
        )
      : note("There are no intermediate buffers."),
    plan.at.length > 0 && note(`Drawn at ${plan.at.join(", ")}.`),
  ];
}
