// Draws the order in which a stage visits two of its axes, with its controls and its legend.

function drawGrid(axes, layouts, { groups, tails }, width, describe, arrows) {
  const [rows, columns] = layouts;
  const [left, top] = [44, 36];
  const size = Math.min((width - left - 4) / columns.length, 420 / rows.length, 34);
  const corner = (cell) => ({ x: left + cell.x * size, y: top + cell.y * size });
  const square = (cell, attributes) => {
    const onmouseenter = () => describe(cell);
    const inset = cell.runs ? 0.5 : 1.5;
    const { x, y } = corner(cell);
    const side = size - 2 * inset;
    cell.centre = { x: x + size / 2, y: y + size / 2 };
    return svg("rect", {
      x: x + inset,
      y: y + inset,
      width: side,
      height: side,
      rx: 2,
      onmouseenter,
      ...attributes,
    });
  };
  const hues = new Map([...new Set(groups.map((group) => group.chunk))].map((chunk, at) => [chunk, at]));
  const last = Math.max(...groups.map((group) => group.time));
  const [fills, lines] = [[], []];
  for (const members of Map.groupBy(groups, (group) => group.run).values()) {
    members.forEach((group, rank) => {
      const fill = shade(hues.get(group.chunk), last > 0 ? group.time / last : 0.5);
      const boxes = covering(group.cells).map((box) => ({
        ...corner({ x: box.left, y: box.top }),
        wide: (box.right - box.left + 1) * size,
        high: (box.bottom - box.top + 1) * size,
      }));
      const { wide, high } = (group.box = boxes[0]);
      const centre = ({ box }) => [box.x + box.wide / 2, box.y + box.high / 2];
      const [x2, y2] = centre(group);
      const squares = group.cells.map((cell) => 
        square(cell, { class: "cell", fill, "data-time": group.time + 1, "data-at": cell.at }),
      );
      // Lanes along a diagonal are strung on a line, and any others are outlined.
      const isSlanted = boxes.length > 1 && boxes.length === group.cells.length && axes[0].name;
      const points = group.cells.map(({ centre: { x, y } }) => `${x},${y}`).join(" ");
      const marks = (group.cells.length > 1 && !isSlanted ? boxes : []).map((box) =>
        svg("rect", {
          class: "lanes",
          x: box.x + 2,
          y: box.y + 2,
          width: box.wide - 4,
          height: box.high - 4,
          rx: size / 2 - 2,
        }),
      );
      if (isSlanted) {
        marks.push(svg("polyline", { class: "lanes", points }));
      } else if (size >= 24) {
        const first = corner(group.cells[0]);
        const where = { x: first.x + size / 2, y: first.y + size / 2 + 3.5 };
        marks.push(svg("text", { class: "rank", ...where, "text-anchor": "middle" }, group.time + 1));
      } else if (rank === 0) {
        marks.push(svg("circle", { class: "start", cx: x2, cy: y2, r: 2.5 }));
      } else {
        const [x1, y1] = centre(members[rank - 1]);
        const jumps =
          Math.abs(x2 - x1) > wide + 1.5 * size || Math.abs(y2 - y1) > high + 1.5 * size;
        marks.push(svg("line", { class: jumps ? "trail jump" : "trail", x1, y1, x2, y2 }));
      }
      group.elements = [...squares, ...marks];
      fills.push(squares);
      lines.push(marks);
    });
  }
  const labels = layouts.map((layout, isAcross) => {
    const at = (place, text, name) => {
      const along = (isAcross ? left : top) + place * size;
      const where = isAcross ? { x: along, y: top - 6 } : { x: left - 6, y: along + 3.5 };
      return svg(
        "text",
        { ...where, class: name, "text-anchor": isAcross ? "middle" : "end" },
        text,
      );
    };
    const { isTiled } = layout;
    const stride = size >= 24 ? 1 : 4;
    let free = -Infinity;
    const ticks = layout.ticks.map(({ value, isMajor }) => {
      const place = layout.places.get(value) + 0.5;
      const wanted = stride === 1 || (isTiled ? isMajor : value % stride === 0);
      if (!wanted || place * size < free || !axes[isAcross].name) return null;
      free = place * size + (isAcross ? 7 * String(value).length + 8 : 12);
      return at(place, value);
    });
    const gap = (place) => {
      const [along, beside] = [place * size, Math.min(size, 20) / 2];
      const [x, y] = isAcross ? [left + along, top + beside] : [left + beside, top + along];
      return svg("text", { x, y: y + 3.5, "text-anchor": "middle" }, isAcross ? "⋯" : "⋮");
    };
    return [ticks, layout.gaps.map(gap)];
  });
  return svg(
    "svg",
    {
      class: "order",
      width: left + columns.length * size + 14,
      height: top + rows.length * size + 6,
      role: "img",
      "aria-label": "The order in which the stage visits its elements",
    },
    svg("text", { class: "axis", x: left, y: 12 }, `${axes[1].name} →`),
    axes[0].name &&
      svg("text", { class: "axis", x: 0, y: top - 8 }, `${clipped(axes[0].name, 4)} ↓`),
    labels,
    fills,
    tails.map((cell) => square(cell, { class: "cell tail", "pointer-events": "all" })),
    lines,
    arrows,
  );
}

/** A slider and a button that replay the order. Parallel chunks advance side by side. */
function player(groups, describe) {
  const last = Math.max(0, ...groups.map((group) => group.time));
  const slider = html("input", {
    type: "range",
    min: 0,
    max: last,
    value: last,
    "aria-label": "Time",
  });
  const show = () => {
    for (const { time, elements } of groups) {
      for (const each of elements) each.classList.toggle("later", time > slider.valueAsNumber);
    }
    describe(groups.find((group) => group.time === slider.valueAsNumber)?.cells[0]);
  };
  slider.addEventListener("input", show);
  let timer = null;
  const stop = () => {
    clearInterval(timer);
    [timer, button.textContent] = [null, "▶"];
  };
  const onclick = () => {
    if (timer !== null) return stop();
    if (slider.valueAsNumber === last) slider.value = 0;
    button.textContent = "❚❚";
    timer = setInterval(
      () => {
        show();
        if (slider.valueAsNumber === last || !slider.isConnected) stop();
        slider.stepUp();
      },
      Math.min(Math.max(8000 / last, 25), 350),
    );
  };
  const button = html("button", { onclick, "aria-label": "Play" }, "▶");
  return html("div", { class: "controls" }, button, slider);
}

function orderLegend(axes, { groups, tails, parallel }, hasArrows) {
  const key = (text, ...shapes) =>
    html("span", {}, svg("svg", { width: 30, height: 12 }, shapes), text);
  const box = (x, attributes) =>
    svg("rect", { x, y: 1.5, width: 9, height: 9, rx: 2, ...attributes });
  const lengths = axes.filter((axis) => axis.tail > 0).map((axis) => `; ${axis.tail} of ${axis.name}`);
  const three = (fill, step = 10) => [0, 1, 2].map((at) => box(at * step, { fill: fill(at) }));
  return html(
    "div",
    { class: "legend" },
    key(
      "earlier to later",
      three((at) => shade(0, at / 2)),
    ),
    parallel &&
      key(
        `parallel over ${clipped(parallel.name, 24)}`,
        three((at) => shade(at, 0.6)),
      ),
    groups.some((group) => group.cells.length > 1) &&
      key(
        "one vector or intrinsic",
        box(1, { fill: shade(0, 0.3), width: 27 }),
        box(1, { class: "lanes", width: 27, rx: 4.5 }),
      ),
    axes.some((axis) => new Set(axis.tiles.values()).size > 1) &&
      key(
        "tiles",
        [0, 17].map((x) => box(x, { width: 12, fill: shade(0, 0.5) })),
      ),
    hasArrows &&
      key(
        "is read by the cell under the pointer; red if a call was refused for it",
        svg("path", { class: "dependence", d: "M2 5H22V2.5L28 6L22 9.5V7H2Z" }),
      ),
    tails.length > 0 && key(`tail, outside the domain${lengths.join("")}`, box(10, { class: "cell tail" })),
  );
}

function orderPicture(view) {
  const names = [...view.stages]
    .filter(([, node]) => trace.spaces[node.space])
    .map(([name]) => name);
  const menu = (label, options, chosen, choose) =>
    html(
      "select",
      { "aria-label": label, onchange: (event) => choose(event.target.selectedIndex) },
      options.map((text, at) => html("option", { selected: at === chosen ? "" : undefined }, text)),
    );
  const stage = names.includes(view.stage) ? view.stage : undefined;
  const choices = stage === undefined ? [view.stage ?? "", ...names] : names;
  const stages = [
    menu("Stage", apart(choices, 20), choices.indexOf(view.stage), (at) =>
      view.choose({ pinned: choices[at], axes: null }),
    ),
    view.pinned !== null &&
      html(
        "button",
        { class: "link", onclick: () => view.choose({ pinned: null, axes: null }) },
        "follow the step",
      ),
  ];
  const space = trace.spaces[view.stages.get(stage)?.space];
  const all =
    space?.axes.map((axis) => surveyed(space, axis)).filter((axis) => axis.values.length > 1) ?? [];
  if (all.length === 0) {
    const role = view.stages.get(view.stage)?.role;
    const reason = { inlined: "is inlined, and has no loops", view: "is a view, and has no loops" }[
      role
    ];
    return [
      html("div", { class: "controls" }, stages),
      note(`This stage ${reason ?? "has no fixed loops to draw"}.`),
    ];
  }
  const chosen = view.axes?.map((key) => all.find((axis) => axis.key === key));
  const axes =
    stage === view.pinned && chosen?.every(Boolean)
      ? chosen
      : tellingAxes(all, trace.spaces[view.previous.get(stage)?.space]);
  const pickers = axes.map((axis, side) => {
    const choose = (at) => {
      const picked = axes.includes(all[at]) ? axes.toReversed() : axes.with(side, all[at]);
      view.choose({ pinned: stage, axes: picked.map((each) => each.key) });
    };
    const picker = menu(
      side ? "Across" : "Down",
      all.map((each) => each.name),
      all.indexOf(axis),
      choose,
    );
    return all.length > 1 && html("label", {}, side ? "across " : "down ", picker);
  });
  if (axes.length === 1)
    axes.unshift({ name: "", key: "none", value: 0, steps: [], tiles: new Map([[0, 0]]), values: [0] });
  const layouts = [laidOut(axes[0]), laidOut(axes[1])];
  const found = visits(space, axes, layouts);
  const cells = found.groups.flatMap((group) => group.cells);
  const refusals = (view.step.refusedCalls ?? []).filter((each) => each.stage === stage);
  const arrows = space.dependences.length ? dependenceArrows(space, axes, cells, refusals) : null;
  const nest = html("pre", { class: "nest" });
  const loops = space.steps.filter((step) => step.name !== undefined && step.extent !== 1);
  const describe = (cell) => {
    if (!cell) return;
    if (cell.runs) arrows?.point(cell);
    const headers = loops.map(
      (step, depth) =>
        `${" ".repeat(depth)}for ${clipped(step.name, 24)} in ${step.kind}(${valueOf(step.extent, cell.values)})`,
    );
    const column = Math.max(...headers.map((text) => text.length)) + 2;
    const line = (step, at) =>
      html(
        "div",
        { class: found.moving.has(step) ? "" : "held" },
        highlighted(headers[at].padEnd(column), "loops"),
        `${found.moving.has(step) ? "at" : "held at"} ${cell.values[step.key]}`,
      );
    nest.replaceChildren(...loops.map(line));
  };
  const grid = drawGrid(axes, layouts, found, view.width - 12, describe, arrows?.layer);
  describe(arrows?.start ?? cells[0]);
  return [
    html("div", { class: "controls" }, stages, pickers),
    grid,
    player(found.groups, describe),
    nest,
    orderLegend(axes, found, arrows !== null),
    space.at.length > 0 && note(`Drawn at ${space.at.join(", ")}.`),
  ];
}
