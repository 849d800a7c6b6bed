// Arrows on the Order picture, to one cell of a recurrence from each element that it reads.

// How far from the cell an axis that is not drawn is searched for the element read.
const HIDDEN_REACH = 3;

/** The cells whose elements `reader` reads, each with its distance along every axis. */
function sourcesOf(space, axes, cells, reader) {
  let guesses = [{}];
  for (const axis of space.axes.filter((each) => !axes.some(({ key }) => key === each.key))) {
    const near = Array.from({ length: 2 * HIDDEN_REACH + 1 }, (_, at) => at - HIDDEN_REACH);
    guesses = guesses.flatMap((guess) => near.map((by) => ({ ...guess, [axis.key]: by })));
    guesses = guesses.filter((guess) => Object.values(guess).filter(Boolean).length < 2);
  }
  const values = { ...reader.values };
  return cells.flatMap((cell) => {
    const reads = guesses.map((guess) => {
      for (const { key } of space.axes) values[`from ${key}`] = cell.values[key] + (guess[key] ?? 0);
      const distance = space.axes.map(({ key }) => values[key] - values[`from ${key}`]);
      return space.dependences.some((test) => valueOf(test, values)) && distance.join();
    });
    const distances = reads.filter(Boolean);
    return distances.length && cell !== reader ? [{ cell, distances }] : [];
  });
}

/** A layer of arrows, the cell to start at, and a function that points them at a cell. */
function dependenceArrows(space, axes, cells, refusals) {
  const layer = svg("g", { class: "arrows", "pointer-events": "none" });
  const broken = refusals.map(({ reader, source }) => source.map((x, at) => reader[at] - x).join());
  const point = (reader) => {
    const arrow = ({ cell, distances }) => {
      const [from, to] = [cell.centre, reader.centre];
      const turn = (Math.atan2(to.y - from.y, to.x - from.x) * 180) / Math.PI;
      const length = Math.hypot(to.x - from.x, to.y - from.y) - 3;
      const isBroken = distances.some((each) => broken.includes(each));
      return svg("path", {
        class: `dependence ${isBroken ? "broken" : ""}`,
        transform: `translate(${from.x} ${from.y}) rotate(${turn})`,
        d: `M0 -1H${length - 6}V-3.5L${length} 0L${length - 6} 3.5V1H0Z`,
      });
    };
    layer.replaceChildren(...sourcesOf(space, axes, cells, reader).map(arrow));
  };
  const isEarly = (cell) => axes.every(({ key, low }) => !(cell.values[key] - low > 6));
  const start = cells.filter(isEarly).reduce((a, b) => (a.x + a.y > b.x + b.y ? a : b), cells[0]);
  return { layer, start, point };
}
