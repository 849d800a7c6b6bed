// Where the time goes: after each scheduling call, by stage, and against the machine's roofs.

const STAGES_DRAWN = 24;

function scaled(value, units) {
  const rounded = +value.toPrecision(3);
  const [unit, size] = units.find(([, least]) => rounded >= least) ?? units.at(-1);
  return `${+(rounded / size).toPrecision(3)} ${unit}`.trim();
}

const duration = (seconds) =>
  seconds ? scaled(seconds, [["s", 1], ["ms", 1e-3], ["µs", 1e-6], ["ns", 1e-9]]) : "0";
const quantity = (count) => scaled(count, [["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3], ["", 1]]);
const percent = (share) => `${share > 0 && share < 0.01 ? +(100 * share).toPrecision(1) : Math.round(100 * share)}%`;

/** Maps values onto `[from, to]` by their logarithms. `ticks` are the powers of ten in range. */
function logScale(values, from, to) {
  const [low, high] = [Math.min(...values) / 1.6, Math.max(...values) * 1.6].map(Math.log10);
  const scale = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  const count = Math.floor(high) - Math.ceil(low) + 1;
  scale.ticks = Array.from({ length: count }, (_, at) => 10 ** (Math.ceil(low) + at));
  [scale.low, scale.high] = [10 ** low, 10 ** high];
  return scale;
}

/** A bar for each call that was timed, from the machine's limit. */
function staircase(view) {
  const timed = trace.steps.filter((step) => step.seconds);
  if (timed.length === 0) return note("Call trace.measure() to see the time after each call.");
  const limit = trace.time?.limit;
  const [left, top, pitch] = [Math.round(view.width * 0.45), 18, 17];
  const x = logScale([...timed.map((step) => step.seconds), limit].filter(Boolean), left, view.width - 92);
  const bottom = top + timed.length * pitch;
  const stages = apart(timed.map((step) => step.stage ?? ""), 13);
  const bar = (step, at) => {
    const [y, gain] = [top + at * pitch, at ? timed[at - 1].seconds / step.seconds : 1];
    const name = step.call ? `${stages[at]} ${step.call.slice(step.call.indexOf(`.${step.name}(`) + 1)}` : labelOf(step);
    const change = gain > 1.1 ? "gain" : gain < 1 / 1.1 ? "loss" : "";
    return svg(
      "g",
      {
        class: `stair ${change} ${step === view.step ? "chosen" : ""}`,
        "aria-label": `${step.call ?? labelOf(step)}: ${duration(step.seconds)}`,
        ...pressable(() => view.showStep(step)),
      },
      svg("title", {}, step.call ?? labelOf(step)),
      svg("rect", { class: "band", x: 0, y, width: view.width, height: pitch }),
      svg("text", { x: 2, y: y + 12 }, clipped(name, Math.floor((left - 6) / LETTER))),
      svg("rect", { class: "bar", x: left, y: y + 2, width: x(step.seconds) - left, height: pitch - 4 }),
      svg(
        "text",
        { x: x(step.seconds) + 4, y: y + 12 },
        duration(step.seconds),
        change && svg("tspan", { dx: 4 }, `${+gain.toPrecision(2)}×`),
      ),
    );
  };
  return svg(
    "svg",
    { class: "staircase", width: view.width, height: bottom + 4 },
    timed.map(bar),
    limit > 0 && [
      svg("line", { class: "bound", x1: x(limit), x2: x(limit), y1: top - 4, y2: bottom }),
      svg("text", { class: "limit", x: x(limit) - 4, y: 10 }, `the limit, ${duration(limit)}; log scale`),
    ],
  );
}

function stageShares(stages) {
  const names = apart(stages.map((stage) => stage.name), 30);
  const row = (stage, at) =>
    html(
      "div",
      { class: "share", title: stage.name },
      html("div", { class: "fill", style: `width: ${100 * stage.share}%; background: ${shade(at, 0.7)}` }),
      html("b", {}, html("span", { class: "swatch", style: `background: ${shade(at, 0.7)}` }, at + 1), ` ${names[at]}`),
      html("span", { class: "figures" }, `${duration(stage.seconds)}, ${percent(stage.share)}`),
      html(
        "p",
        {},
        `Bound by ${stage.bound}, at ${percent(stage.of_limit)} of the limit. `,
        stage.operations > 0 && `${quantity(stage.operations)} operations`,
        stage.operations > 1.05 * stage.needed_operations && `, for ${quantity(stage.needed_operations)} needed`,
        stage.operations > 0 && ".",
      ),
      stage.advice && stage.share >= 0.02 && html("p", { class: "advice" }, prose(stage.advice)),
    );
  return stages.map(row);
}

/** Each stage's speed against its arithmetic for each byte, under what the CPU and its caches allow. */
function roofline(stages, width) {
  const { peak, bandwidths } = trace.time;
  const points = stages
    .map((stage, at) => ({ stage, at, speed: stage.needed_operations / stage.seconds }))
    .filter(({ speed }) => speed > 0);
  if (points.length === 0) return note("No stage does arithmetic.");
  const corners = bandwidths.map(([, rate]) => peak / rate);
  const known = points.filter(({ stage }) => stage.bytes).map(({ stage }) => stage.needed_operations / stage.bytes);
  const [left, top, bottom] = [46, 16, 190];
  const x = logScale([...known, corners[0] / 4, corners.at(-1) * 4], left, width - 10);
  const y = logScale([...points.map(({ speed }) => speed), peak, peak / 30], bottom, top);
  const roof = ([name, rate]) => {
    const start = Math.max(x.low, y.low / rate);
    const [x1, y1, x2, y2] = [x(start), y(start * rate), x(peak / rate), y(peak)];
    const turn = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
    return [
      svg("path", { class: "roof", d: `M${x1} ${y1}L${x2} ${y2}H${width - 10}` }),
      svg("text", { transform: `translate(${x1} ${y1}) rotate(${turn})`, x: 8, y: -3 }, name),
    ];
  };
  const dot = ({ stage, at, speed }) => {
    // A stage that shares no bytes with other nests stands at the right edge.
    const [cx, cy] = [stage.bytes ? x(stage.needed_operations / stage.bytes) : width - 14, y(speed)];
    return svg(
      "g",
      { class: "dot" },
      svg("title", {}, `${stage.name}: ${quantity(speed)} operations a second`),
      svg("circle", { cx, cy, r: 6 + 5 * Math.sqrt(stage.share), fill: shade(at, 0.7) }),
      svg("text", { class: "rank", x: cx, y: cy + 3.5, "text-anchor": "middle" }, at + 1),
    );
  };
  return svg(
    "svg",
    { class: "roofline", width, height: bottom + 30, role: "img", "aria-label": "Roofline" },
    svg("rect", { class: "frame", x: left, y: top, width: width - 10 - left, height: bottom - top }),
    x.ticks.map((tick) => svg("text", { x: x(tick), y: bottom + 12, "text-anchor": "middle" }, quantity(tick))),
    y.ticks.map((tick) => svg("text", { x: left - 4, y: y(tick) + 3.5, "text-anchor": "end" }, quantity(tick))),
    svg("text", { x: left, y: 10 }, `operations a second; float32's peak is ${quantity(peak)}`),
    svg("text", { x: width - 10, y: bottom + 25, "text-anchor": "end" }, "operations for each byte"),
    bandwidths.map(roof),
    points.toReversed().map(dot),
  );
}

function timePicture(view) {
  const stairs = [html("h2", {}, "After each call"), staircase(view)];
  if (!trace.time) return [stairs, note("The schedule was refused, so it has no final time.")];
  const busy = trace.time.stages.filter((stage) => stage.seconds > 0);
  const [stages, rest] = [busy.slice(0, STAGES_DRAWN), busy.slice(STAGES_DRAWN)];
  const total = (some, name) => some.reduce((sum, stage) => sum + stage[name], 0);
  const parts = [
    html("h2", {}, "The final kernel, by stage"),
    note(`${duration(total(busy, "seconds"))}, ${trace.time.conditions}.`),
    stageShares(stages),
    rest.length > 0 && note(`${rest.length} more take ${percent(total(rest, "share"))}.`),
    trace.time.notes.map((text) => note(prose(text))),
    html("h2", {}, "Roofline"),
    roofline(stages, view.width),
  ];
  return trace.steps.some((step) => step.seconds) ? [stairs, parts] : [parts, stairs];
}
