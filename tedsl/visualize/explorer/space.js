// Finds when a stage visits each cell in view. It starts from the cells, so extents cost nothing.

// How many values are looked at near each end of an axis, and how many beyond it for a tail.
const [END_VALUES, TAIL_VALUES] = [40, 8];
const MAX_CELLS = { columns: 32, rows: 32 };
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

/** An axis's steps, and its values near both ends, each with the origin of its tile. */
function surveyed(space, axis) {
  const tiles = new Map();
  for (let value = axis.low; value <= axis.high + TAIL_VALUES * space.hasTails; value++) {
    if (value === axis.low + END_VALUES) value = Math.max(value, axis.high - END_VALUES);
    const values = iterationAt(space, { [axis.key]: value });
    if (values || value <= axis.high) tiles.set(value, values ? valueOf(axis.tile, values) : 0);
  }
  return { ...axis, steps: stepsUnder(space, axis.value), tiles, values: [...tiles.keys()] };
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
function laidOut(axis, room) {
  let { values } = axis;
  const startsTile = (at) => axis.tiles.get(values[at]) !== axis.tiles.get(values[at - 1]);
  if (values.length > room) {
    const nearTile = (at) =>
      [0, -1, 1, -2, 2, -3, 3, -4, 4].map((by) => at + by).find(startsTile) ?? at;
    const [head, tail] = [nearTile(room / 2), nearTile(values.length - Math.round(room / 3))];
    values = values.filter((_, at) => at < head || at >= tail);
  }
  const places = new Map();
  const [ticks, gaps] = [[], []];
  let next = 0;
  values.forEach((value, at) => {
    const skips = values.length < axis.values.length && at > 0 && value > values[at - 1] + 1;
    if (skips) gaps.push(next + 0.9);
    next += skips ? 2 : at > 0 && startsTile(at) ? 0.3 : 0;
    ticks.push({ value, isMajor: at === 0 || skips || startsTile(at) });
    places.set(value, next++);
  });
  return { places, ticks, gaps, length: next };
}

/** The points in view, in order. Those that one vector statement or intrinsic covers form a group. */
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
      if (values) cells.push({ x, y, values, runs: Boolean(valueOf(space.test, values)) });
    }
  }
  const lead = (a, b) => loops.map(({ key }) => a.values[key] - b.values[key]).find(Boolean) ?? 0;
  const running = cells.filter((cell) => cell.runs).sort(lead);
  const together = Map.groupBy(running, (cell) => serial.map(({ key }) => cell.values[key]).join());
  const groups = [...together.values()].map((members) => ({
    cells: members,
    chunk: parallel ? members[0].values[parallel.key] : 0,
  }));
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
