// Finds when a stage visits each cell in view. It starts from the cells, so extents cost nothing.

// An axis of up to ROOM values is drawn whole, and so is a tile or a tail of up to SMALL_TILE.
// Of a larger one, EDGE values at each end are, and so for the first few tiles.
const [ROOM, SMALL_TILE, EDGE, FIRST_TILES] = [32, 16, 3, 3];
const OPERATIONS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  floordiv: (a, b) => (b ? Math.floor(a / b) : 0),
  floormod: (a, b) => (b ? a - b * Math.floor(a / b) : 0),
  min: Math.min,
  max: Math.max,
  and: (a, b) => a && b,
  or: (a, b) => a || b,
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  gt: (a, b) => a > b,
  ge: (a, b) => a >= b,
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
};

function valueOf(tree, values) {
  if (typeof tree === "number") return tree;
  if (typeof tree === "string") return values[tree];
  let result = valueOf(tree[1], values);
  if (tree[0] === "not") return !result;
  if (tree[0] === "select") return valueOf(tree[result ? 2 : 3], values);
  for (let at = 2; at < tree.length; at++)
    result = OPERATIONS[tree[0]](result, valueOf(tree[at], values));
  return result;
}

/** The steps that an expression depends on, outermost first. */
function stepsUnder(space, tree) {
  const keys = new Set([tree].flat(Infinity));
  for (const step of space.steps.toReversed()) {
    if (keys.has(step.key)) [step.value].flat(Infinity).forEach((key) => keys.add(key));
  }
  return space.steps.filter((step) => keys.has(step.key));
}

/** The value of every step where some axes are `at` these values, or null if no loop gets there. */
function iterationAt(space, at) {
  const values = { ...Object.fromEntries(space.axes.map((axis) => [axis.key, axis.first])), ...at };
  for (const step of space.steps) {
    const value = (values[step.key] = valueOf(step.position ?? step.value, values));
    if (step.name !== undefined && (value < 0 || value >= valueOf(step.extent, values))) return null;
  }
  const isSame = (axis) => valueOf(axis.value, values) === values[axis.key];
  return space.axes.every(isSame) ? values : null;
}

/** The last value of an axis that the loops reach, which lies beyond the domain if there is a tail. */
function endOf(space, axis) {
  const reaches = (value) => space.hasTails && iterationAt(space, { [axis.key]: value });
  let [end, stride] = [axis.high, 1];
  while (stride < 2 ** 40 && reaches(end + stride)) [end, stride] = [end + stride, stride * 2];
  for (; stride >= 1; stride /= 2) end += reaches(end + stride) ? stride : 0;
  return end;
}

/** The stretches of an axis to draw: whole tiles at both ends, or the edges of a few large ones. */
function stretchesOf({ low, high, period }, end) {
  if (end - low < ROOM) return [[low, end + 1]];
  const tileOf = (value) => value - ((value - low) % period);
  const around = (value) => [value - EDGE, value + EDGE];
  const tail = end - high > SMALL_TILE / 2 ? [around(high + 1), around(end + 1)] : [[high, end + 1]];
  if (period > SMALL_TILE) {
    const starts = Array.from({ length: FIRST_TILES + 1 }, (_, at) => low + at * period);
    return [...[...starts, tileOf(high), high + 1].map(around), ...tail];
  }
  const head = low + period * Math.max(Math.round(ROOM / 2 / period), 2);
  return [[low, head], [tileOf(Math.min(end + 1 - Math.round(ROOM / 4), high)), high + 1], ...tail];
}

/** An axis's steps, and the values to draw, each with the origin of its tile. */
function surveyed(space, axis) {
  const [end, tiles] = [endOf(space, axis), new Map()];
  for (const [start, stop] of stretchesOf(axis, end).sort(([a], [b]) => a - b)) {
    for (let value = Math.max(start, axis.low); value < Math.min(stop, end + 1); value++) {
      const values = iterationAt(space, { [axis.key]: value });
      tiles.set(value, values ? valueOf(axis.tile, values) : 0);
    }
  }
  const values = [...tiles.keys()].sort((a, b) => a - b);
  return { ...axis, steps: stepsUnder(space, axis.value), tiles, values, tail: end - axis.high };
}

/** The two axes that the schedule, and above all this step, has done most to. */
function tellingAxes(axes, previous) {
  const signature = (step) => `${step.name} ${step.kind}`;
  const old = previous?.steps.map(signature) ?? [];
  const score = (axis) => {
    const loops = axis.steps.filter((step) => step.name !== undefined);
    const has = (...kinds) => loops.some((step) => kinds.includes(step.kind));
    const isNew = previous !== undefined && loops.some((step) => !old.includes(signature(step)));
    const marks = 3 * has("vectorized", "tensorized") + 2 * has("parallel") + has("unrolled");
    return (
      8 * isNew +
      marks +
      9 * axis.carries +
      2 * (loops.length > 1) -
      axis.reduces / 2 +
      Math.min(axis.values.length, 8) / 20
    );
  };
  const best = axes
    .toReversed()
    .sort((a, b) => score(b) - score(a))
    .slice(0, 2);
  return axes.filter((axis) => best.includes(axis));
}

/** Where each value of an axis goes, in cells: tiles stand apart, and a long middle is left out. */
function laidOut({ values, tiles, tail, period }) {
  const startsTile = (at) => tiles.get(values[at]) !== tiles.get(values[at - 1]);
  const places = new Map();
  const [ticks, gaps] = [[], []];
  let next = 0;
  values.forEach((value, at) => {
    const skips = at > 0 && value > values[at - 1] + 1;
    const isInside = skips && !startsTile(at);
    const isLarge = period > SMALL_TILE;
    const gap = isInside ? (isLarge ? 0.5 : 2) : skips ? 2 : at > 0 && startsTile(at) ? (isLarge ? 1.5 : 0.3) : 0;
    if (skips) gaps.push(next + gap / 2);
    next += gap;
    const endsTail = tail > SMALL_TILE / 2 && at === values.length - 1;
    ticks.push({ value, isMajor: at === 0 || startsTile(at) || endsTail });
    places.set(value, next++);
  });
  return { places, ticks, gaps, length: next, isTiled: new Set(tiles.values()).size > 1 };
}

/** The points in view, with their times. Those that one vector or intrinsic covers form a group. */
function visits(space, axes, layouts) {
  const moving = new Set(axes.flatMap((axis) => axis.steps));
  const loops = space.steps.filter((step) => step.name !== undefined);
  const tensorized = loops.findIndex((step) => step.kind === "tensorized");
  const serial = loops.filter(
    (step, at) => step.kind !== "vectorized" && !(at >= tensorized && tensorized >= 0),
  );
  const parallel = loops.find((step) => step.kind === "parallel" && moving.has(step));
  const cells = [];
  for (const [down, y] of layouts[0].places) {
    for (const [across, x] of layouts[1].places) {
      const values = iterationAt(space, { [axes[0].key]: down, [axes[1].key]: across });
      if (values) cells.push({ x, y, values, at: [down, across], runs: Boolean(valueOf(space.test, values)) });
    }
  }
  const order = [...serial, ...loops];
  const lead = (a, b) => order.map(({ key }) => a.values[key] - b.values[key]).find(Boolean) ?? 0;
  const running = cells.filter((cell) => cell.runs).sort(lead);
  const at = (cell, steps) => steps.map(({ key }) => cell.values[key]).join();
  // A parallel loop's chunks start together, once those of the last trip around it have ended.
  const outer = parallel ? serial.slice(0, serial.indexOf(parallel)) : [];
  const groups = [];
  let start = 0;
  for (const round of Map.groupBy(running, (cell) => at(cell, outer)).values()) {
    let longest = 0;
    for (const [chunk, run] of Map.groupBy(round, (cell) => cell.values[parallel?.key] ?? 0)) {
      const together = [...Map.groupBy(run, (cell) => at(cell, serial)).values()];
      groups.push(...together.map((members, rank) => ({ cells: members, chunk, run, time: start + rank })));
      longest = Math.max(longest, together.length);
    }
    start += longest;
  }
  return { groups, tails: cells.filter((cell) => !cell.runs), moving, parallel };
}

/** Rectangles that cover just these cells: a vector may wrap from one row to the next. */
function covering(cells) {
  const isNext = (a, b) => b - a < 1.5;
  const rows = [];
  for (const { x, y } of cells.toSorted((a, b) => a.y - b.y || a.x - b.x)) {
    const last = rows.at(-1);
    if (last?.top === y && isNext(last.right, x)) last.right = x;
    else rows.push({ left: x, right: x, top: y, bottom: y });
  }
  const boxes = [];
  for (const row of rows) {
    const above = boxes.find(
      (box) => box.left === row.left && box.right === row.right && isNext(box.bottom, row.top),
    );
    if (above) above.bottom = row.bottom;
    else boxes.push(row);
  }
  return boxes;
}
