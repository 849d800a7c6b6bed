// The final loops: the bytes that each touches, and the assembly's innermost ones.

const loopFigures = (loop) => [
  counted(loop.instructions, "instruction"),
  counted(loop.multiplyAdds, "multiply-add"),
  counted(loop.spills.length, "spill"),
];

function footprintTable({ rows, sizes }) {
  const buffers = [...new Set(rows.flatMap((row) => Object.keys(row.bytes)))];
  const bytes = (row, name) =>
    Object.hasOwn(row.bytes, name)
      ? html("td", { title: `${figure(row.bytes[name])} bytes` }, inBytes(row.bytes[name]))
      : html("td");
  const loops = apart(rows.map((row) => row.text.replace(/^for (.*) in .*$/, "$1")), 16);
  const line = (row, at) =>
    html(
      "tr",
      {},
      html("td", { title: row.text }, loops[at]),
      html("td", {}, row.trips === null ? "varies" : figure(row.trips)),
      buffers.map((name) => bytes(row, name)),
    );
  const titles = ["loop", "trips", ...apart(buffers, 14)];
  const heads = ["loop", "trips", ...buffers].map((name, at) => html("th", { title: name }, titles[at]));
  const at = Object.entries(sizes).map(([name, size]) => `${name} = ${size}`);
  return [
    html("h2", {}, "Bytes touched around the busiest statement"),
    scrolling("Bytes touched", html("table", {}, html("tr", {}, heads), rows.map(line))),
    at.length > 0 && note(`Counted at ${at.join(", ")}.`),
  ];
}

function loopsPicture(view) {
  if (trace.steps.at(-1).error)
    return note("The schedule was refused before its code was generated.");
  const card = (loop) => {
    const [instructions, multiplyAdds, spills] = loopFigures(loop);
    return html(
      "button",
      { class: "card", "aria-pressed": loop === view.loop, onclick: () => view.showLoop(loop) },
      html("b", {}, loop.stage),
      html("span", { class: "figures", title: "Of the modelled time of these loops" }, percent(loop.share)),
      html(
        "p",
        {},
        `${instructions}, ${multiplyAdds}, `,
        html("span", { class: loop.spills.length ? "spills" : "" }, spills),
      ),
      loop.counts
        .slice(0, 10)
        .map(([name, count]) => html("span", { class: "count" }, `${count} ${name}`)),
    );
  };
  return [
    trace.loops?.rows && footprintTable(trace.loops),
    html("h2", {}, "Innermost loops of the assembly, hottest first"),
    trace.inner.length ? trace.inner.map(card) : note("The assembly has no loops."),
  ];
}
