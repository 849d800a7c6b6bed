// The program after a step, with its diff. A listing may have 100,000 lines, so each chunk of it
// is plain text, which the browser can still search, until it scrolls into view.
// That is also why lines are coloured here, and not by Pygments as the page is written.

const ROW_HEIGHT = 19;
const CODE_LETTER = 7.2;
const CHUNK = 100;
const CONTEXT = 8;
const NUMBER = String.raw`(?<number>(?<![\w.])(?:0x[\da-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b)`;
const grammar = (...parts) =>
  new RegExp([...parts.map((each) => each.source), NUMBER].join("|"), "g");
const GRAMMARS = {
  loops: grammar(
    /(?<comment>(?<=^|\s)# .*)/,
    /(?<annotation>\b(?:parallel|vectorized|unrolled|tensorized|once_at_build)(?=[(:])|(?<=^\s*)inline(?= ))/,
    /(?<keyword>(?<![\w.])(?:def|for|in|if|elif|else|with|and|or|not|pass)(?![\w.[]))/,
    /(?<name>[A-Za-z_][\w.]*(?=\())/,
  ),
  llvm: grammar(
    /(?<comment>;.*)/,
    /(?<annotation>^[\w.]+:|^define|^declare)/,
    /(?<keyword>(?<=^\s+%\S+ = |^\s+)(?:tail )?[a-z]+\b)/,
    /(?<name>@[\w.]+)/,
  ),
  asm: grammar(
    /(?<comment>^\s+\.\w.*|;.*)/,
    /(?<annotation>^[\w."]+:)/,
    /(?<keyword>(?<=^\s+)[a-z][\w.]*)/,
    /(?<name>\.?LBB\w+)/,
  ),
};

/** The text from `start` to `stop`, coloured as part of its whole line. */
function highlighted(text, language, start = 0, stop = text.length) {
  const parts = [];
  let at = start;
  for (const match of text.matchAll(GRAMMARS[language])) {
    const from = Math.max(match.index, at);
    const to = Math.min(match.index + match[0].length, stop);
    if (from >= to) continue;
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    parts.push(text.slice(at, from), html("span", { class: kind }, text.slice(from, to)));
    at = to;
  }
  return [...parts, text.slice(at, stop)];
}

const indentOf = (text) => text.length - text.trimStart().length;

/** Gives two versions of a line the `spans` that are not in their longest common subsequence. */
function markDifference(old, now) {
  const [a, b] = [old, now].map((row) => [...row.text.matchAll(/[\w.]+|\S/g)]);
  if (a.length * b.length > 40_000) return;
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      const skipped = Math.max(common[i + 1][j], common[i][j + 1]);
      common[i][j] = a[i][0] === b[j][0] ? common[i + 1][j + 1] + 1 : skipped;
    }
  }
  if (common[0][0] < Math.min(a.length, b.length) * 0.6) return;
  [old.spans, now.spans] = [[], []];
  const mark = ({ spans }, word) => {
    const start = word.index <= spans.at(-1)?.[1] + 1 ? spans.pop()[0] : word.index;
    spans.push([start, word.index + word[0].length]);
  };
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    if (a[i] && b[j] && a[i][0] === b[j][0]) [i, j] = [i + 1, j + 1];
    else if (a[i] && (!b[j] || common[i + 1][j] >= common[i][j + 1])) mark(old, a[i++]);
    else mark(now, b[j++]);
  }
}

function editRows(edit, whole) {
  const kinds = { "+": "added", "-": "removed", " ": "" };
  const rows = edit.rows.map((id, at) => ({ text: trace.lines[id], kind: kinds[edit.marks[at]] }));
  for (const { 0: run, 1: removed, index } of edit.marks.matchAll(/(-+)\++/g)) {
    const old = rows.slice(index, index + removed.length);
    const now = rows.slice(index + removed.length, index + run.length);
    // Lines are shown level with those that replace them, however the loops around have changed.
    const shift = indentOf(now[0].text) - indentOf(old[0].text);
    for (const row of old) row.shift = shift;
    const firstWord = (row) => row.text.match(/[\w.]+/)?.[0];
    for (const row of now.toReversed()) {
      const at = old.findLastIndex((each) => firstWord(each) === firstWord(row));
      if (at < 0) continue;
      old[at].pair = row.pair = [old[at], row];
      old.length = at;
    }
  }
  const quiet = whole ? [] : [...edit.marks.matchAll(new RegExp(` {${3 * CONTEXT},}`, "g"))];
  for (const { 0: run, index } of quiet.toReversed()) {
    const hidden = rows.slice(index + CONTEXT, index + run.length - CONTEXT);
    rows.splice(index + CONTEXT, hidden.length, {
      kind: "fold",
      rows: hidden,
      text: counted(hidden.length, "line"),
    });
  }
  return rows;
}

function sectionsBefore(position) {
  const sections = [];
  for (const step of trace.steps.slice(0, position)) {
    for (const edit of (step.edits ?? []).toReversed()) {
      sections.splice(edit.start, edit.stop - edit.start, ...edit.sections);
    }
  }
  return sections;
}

/** The rows of a step. Unless `whole`, the stages that it left alone are folded away. */
function listingRows(position, whole) {
  const { edits, kind } = trace.steps[position];
  const plain = (sections) =>
    sections.flatMap(([, ids]) => ids.map((id) => ({ text: trace.lines[id], kind: "" })));
  if (kind === "declare") return plain(edits.flatMap((edit) => edit.sections));
  const old = sectionsBefore(position);
  const untouched = (start, stop) => {
    const sections = old.slice(start, stop);
    const rows = plain(sections);
    if (whole || edits.length === 0 || rows.length < 4) return rows;
    const names = sections.map(([title]) => title).filter((_, at) => start + at > 0);
    return [
      {
        kind: "fold",
        rows,
        text: `${counted(rows.length, "line")}: ${clipped(names.join(", "), 90)}`,
      },
    ];
  };
  return [
    ...edits.flatMap((edit, at) => [
      ...untouched(edits[at - 1]?.stop ?? 0, edit.start),
      ...editRows(edit, whole),
    ]),
    ...untouched(edits.at(-1)?.stop ?? 0, old.length),
  ];
}

/** The assembly, with a summary over each innermost loop. Unless `whole`, the rest is folded. */
function assemblyRows(text, whole) {
  const aligned = (line) => line.replace(/^\t(\S+)\s*/, (_, word) => `    ${word.padEnd(13)} `);
  const lines = text.split("\n").map((line) => ({ text: aligned(line), kind: "" }));
  for (const loop of trace.inner) {
    for (const at of loop.lines) lines[at].kind = "loop";
    for (const at of loop.spills) lines[at].kind = "spill";
    lines[loop.lines[0]].loop = loop;
  }
  const rows = [];
  for (const line of lines) {
    const { loop } = line;
    if (loop)
      rows.push({
        kind: "summary",
        heads: loop,
        text: `${loop.stage}: ${loopFigures(loop).join(", ")}`,
      });
    if (whole || line.kind || trace.inner.length === 0) {
      rows.push(line);
      continue;
    }
    if (rows.at(-1)?.kind !== "fold") rows.push({ kind: "fold", rows: [] });
    rows.at(-1).text = counted(rows.at(-1).rows.push(line), "line");
  }
  return rows;
}

let chunkWatcher;

/** Shows the rows, scrolled to the one at `focus` unless they are to `stay` as they are. */
function showRows(rows, language, focus, stay = false) {
  const code = byId("code");
  // The deepest line keeps over half of the width.
  const depthOf = (row) => Math.max(indentOf(row.text) + (row.shift ?? 0), 0);
  const deepest = rows.reduce((most, row) => Math.max(most, depthOf(row)), 1);
  const step = Math.min(language === "loops" ? 0.75 : 1, (0.3 * code.clientWidth) / CODE_LETTER / deepest);
  const rowElement = (row, at) => {
    if (row.kind === "fold") {
      const unfold = () => {
        showRows([...rows.slice(0, at), ...row.rows, ...rows.slice(at + 1)], language, at, true);
        code.focus({ preventScroll: true });
      };
      return html("div", { class: "row fold", ...pressable(unfold) }, row.text);
    }
    if (row.pair && !row.spans) markDifference(...row.pair);
    const indent = indentOf(row.text);
    const ends = [indent, ...(row.spans ?? []).flat(), row.text.length];
    const parts = ends.slice(1).map((stop, part) => {
      const words = highlighted(row.text, language, ends[part], stop);
      return part % 2 ? html("mark", {}, words) : words;
    });
    const depth = depthOf(row) * step;
    const attributes = { class: `row ${row.kind}`, style: `--depth: ${depth}ch` };
    return html("div", attributes, row.kind === "summary" ? row.text : parts);
  };
  const colour = (chunk) => {
    const start = +chunk.dataset.start;
    chunk.replaceChildren(
      ...rows.slice(start, start + CHUNK).map((row, at) => rowElement(row, start + at)),
    );
    chunk.classList.remove("plain");
    chunk.style.height = "";
    chunkWatcher.unobserve(chunk);
  };
  chunkWatcher?.disconnect();
  chunkWatcher = new IntersectionObserver(
    (entries) =>
      entries.filter((each) => each.isIntersecting).forEach((each) => colour(each.target)),
    { root: code, rootMargin: "600px" },
  );
  const chunks = [];
  for (let start = 0; start < rows.length; start += CHUNK) {
    const part = rows.slice(start, start + CHUNK);
    const attributes = {
      class: "chunk plain",
      "data-start": start,
      style: `height: ${part.length * ROW_HEIGHT}px`,
    };
    chunks.push(html("div", attributes, part.map((row) => row.text).join("\n")));
    chunkWatcher.observe(chunks.at(-1));
  }
  const before = code.scrollTop;
  code.replaceChildren(...chunks);
  const first = Math.floor(Math.max(focus, 0) / CHUNK);
  chunks.slice(Math.max(first - 1, 0), first + 2).forEach(colour);
  const top = chunks[first].children[focus % CHUNK]?.offsetTop ?? 0;
  code.scrollTop = stay ? before : top < code.clientHeight * 0.6 ? 0 : top - 4 * ROW_HEIGHT;
}

function showCode(position, whole, loop) {
  const step = trace.steps[position];
  if (step.text === undefined) {
    const rows = listingRows(position, whole);
    showRows(
      rows,
      "loops",
      rows.findIndex((row) => row.kind === "added" || row.kind === "removed"),
    );
  } else if (step.kind === "asm") {
    const rows = assemblyRows(step.text, whole);
    showRows(
      rows,
      "asm",
      rows.findIndex((row) => loop && row.heads === loop),
    );
  } else {
    const rows = step.text.split("\n").map((text) => ({ text, kind: "" }));
    const defines = (row) =>
      row.text.startsWith("define") && row.text.includes(`@${loop?.function}(`);
    showRows(rows, "llvm", rows.findIndex(defines));
  }
}
