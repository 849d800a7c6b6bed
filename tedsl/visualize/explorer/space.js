// Runs a stage's loops over two of its axes, testing each point against the stage's isl set.

const MAX_TRIPS = 2_000_000;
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

/** Runs the `moving` loops, the others held still. `enter` can skip what lies inside a step. */
function runLoops(space, moving, visit, enter = () => true) {
  const values = {};
  let trips = 0;
  const run = (depth) => {
    const step = space.steps[depth];
    if (!step) return visit(values);
    const first =
      step.name === undefined ? valueOf(step.value, values) : moving.has(step) ? 0 : step.first;
    const moves = step.name !== undefined && moving.has(step);
    const stop = moves ? valueOf(step.extent, values) : first + 1;
    for (let at = first; at < stop && trips < MAX_TRIPS; at++) {
      trips += moves;
      values[step.key] = at;
      if (enter(step, values)) run(depth + 1);
    }
  };
  run(0);
  return trips < MAX_TRIPS;
}

/** An axis's steps, and each value that they give it with the origin of its tile. */
function surveyed(space, axis) {
  const steps = stepsUnder(space, axis.value);
  const tiles = new Map();
  const visit = (values) => void tiles.set(valueOf(axis.value, values), valueOf(axis.tile, values));
  // Nothing inside the axis's last step can change it.
  runLoops(space, new Set(steps), visit, (step, values) => step !== steps.at(-1) || visit(values));
  return { ...axis, steps, tiles, values: [...tiles.keys()].sort((a, b) => a - b) };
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
    // A long tail must not crowd out the end of the domain.
    values = values.filter(
      (value) => value < (axis.stop ?? Infinity) + 4 && (value > -4 || axis.reduces),
    );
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
  const [cells, groups] = [new Map(), new Map()];
  const placeOf = (at, values) => layouts[at].places.get(valueOf(axes[at].value, values));
  const inView = (step, values) =>
    axes.every((axis, at) => step !== axis.steps.at(-1) || placeOf(at, values) !== undefined);
  const visit = (values) => {
    const [y, x] = [placeOf(0, values), placeOf(1, values)];
    const runs = Boolean(valueOf(space.test, values));
    const earlier = cells.get(`${x} ${y}`);
    if (earlier && (earlier.runs || !runs)) return;
    const cell = { x, y, runs, values: { ...values } };
    cells.set(`${x} ${y}`, cell);
    if (!runs) return;
    const key = serial.map((step) => values[step.key]).join();
    if (!groups.has(key))
      groups.set(key, { cells: [], chunk: parallel ? values[parallel.key] : 0 });
    groups.get(key).cells.push(cell);
  };
  const isComplete = runLoops(space, moving, visit, inView);
  const tails = [...cells.values()].filter((cell) => !cell.runs);
  return { groups: [...groups.values()], tails, moving, parallel, isComplete };
}
