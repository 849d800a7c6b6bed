// The list of steps, what is selected, and the keys.

const PICTURES = {
  Order: orderPicture,
  Stages: graphPicture,
  Memory: memoryPicture,
  Loops: loopsPicture,
};
const GROUPS = {
  declare: "Declaration",
  schedule: "Schedule",
  pass: "Passes",
  llvm: "Code",
  asm: "Code",
};
const LABELS = { declare: "as declared", llvm: "LLVM IR", asm: "assembly" };
// The steps that one picture says most about.
const PICTURE_OF = { plan_memory: "Memory", asm: "Loops" };

const selection = {
  position: 0,
  tab: "Order",
  usualTab: "Order",
  whole: false,
  stage: null,
  axes: null,
  loop: trace.inner[0],
};
const labelOf = (step) => LABELS[step.kind] ?? step.name;
const refusal = trace.steps.at(-1).error;

function stagesAfter(position) {
  const stages = new Map();
  for (const step of trace.steps.slice(0, position + 1)) {
    for (const [name, node] of step.stages ?? []) {
      if (node) stages.set(name, node);
      else stages.delete(name);
    }
  }
  return stages;
}

/** The stage that a step is about, if it is about one. */
function subjectOf(step) {
  const changed = (step.stages ?? []).filter(([, node]) => node).map(([name]) => name);
  if (step.kind === "schedule") return changed[0];
  if (step.kind === "declare") return changed.at(-1);
  return step.edits?.flatMap((edit) => edit.sections).at(-1)?.[0];
}

function listSteps() {
  let [group, stage] = [null, null];
  const entry = (step, position) => {
    const marks = (step.edits ?? []).map((edit) => edit.marks).join("");
    const [added, removed] = ["+", "-"].map((mark) => marks.split(mark).length - 1);
    const isBlamed = step.location !== undefined && refusal?.includes(`(${step.location})`);
    const state = step.error ? "refused" : isBlamed ? "blamed" : step.changed ? "" : "unchanged";
    const headings = [
      GROUPS[step.kind] !== group && html("h2", {}, (group = GROUPS[step.kind])),
      step.call &&
        (subjectOf(step) ?? stage) !== stage &&
        html("div", { class: "stage" }, (stage = subjectOf(step))),
    ];
    step.words =
      `${step.call ?? labelOf(step)} ${step.call ? `${stage} ${step.location}` : ""}`.toLowerCase();
    step.element = html(
      "div",
      { class: `step ${state}`, role: "option", title: step.call, onclick: () => select(position) },
      labelOf(step),
      html(
        "span",
        { class: "detail" },
        step.error ? "refused" : step.call?.match(/\.\w+\((.*)\)$/s)?.[1],
      ),
      step.kind === "pass" && added > 0 && html("span", { class: "plus" }, `+${added}`),
      step.kind === "pass" && removed > 0 && html("span", { class: "minus" }, `−${removed}`),
    );
    return [headings, step.element];
  };
  filled(byId("steps"), {}, trace.steps.map(entry));
}

function filterSteps() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  for (const step of trace.steps)
    step.element.hidden = !words.every((word) => step.words.includes(word));
  let isEmpty = true;
  for (const element of [...byId("steps").children].reverse()) {
    if (element.matches(".step")) isEmpty &&= element.hidden;
    if (element.matches(".stage")) [element.hidden, isEmpty] = [isEmpty, true];
    if (element.matches("h2")) isEmpty = true;
  }
}

function showPicture() {
  const picture = byId("picture");
  for (const tab of byId("tabs").children)
    tab.setAttribute("aria-selected", tab.textContent === selection.tab);
  const view = {
    ...selection,
    stages: stagesAfter(selection.position),
    previous: stagesAfter(selection.position - 1),
    width: Math.min(picture.clientWidth - 40, 640),
    choose: (changes) => {
      Object.assign(selection, changes);
      showPicture();
    },
    showLoop: (loop) => {
      selection.loop = loop;
      select(trace.steps.length - 1);
    },
  };
  picture.replaceChildren();
  filled(picture, {}, [PICTURES[selection.tab](view)]);
  const current = picture.querySelector(".current");
  if (current) reveal(picture, current, true);
}

function showStep() {
  const step = trace.steps[selection.position];
  byId("call").textContent = step.call ?? labelOf(step);
  const about =
    [step.location, step.summary].filter(Boolean).join(": ") ||
    (step.text && counted(step.text.split("\n").length, "line"));
  byId("location").textContent = step.error
    ? "Refused. Below is the program that it was given."
    : about + (step.changed ? "" : " (Nothing changed.)");
  byId("error").textContent = step.error ?? "";
  byId("error").hidden = !step.error;
  byId("modes").hidden = !step.changed || step.kind === "declare" || step.kind === "llvm";
  const [changes, whole] = byId("modes").children;
  changes.textContent = step.kind === "asm" ? "Inner loops" : "Changes";
  changes.setAttribute("aria-pressed", !selection.whole);
  whole.setAttribute("aria-pressed", selection.whole);
  showCode(selection.position, selection.whole, selection.loop);
}

function select(position) {
  const step = trace.steps[position];
  trace.steps[selection.position].element.setAttribute("aria-selected", false);
  step.element.setAttribute("aria-selected", true);
  reveal(byId("steps"), step.element, false);
  const stages = stagesAfter(position);
  const drawn = [...stages.keys()].findLast((name) => "space" in stages.get(name));
  const stage = [subjectOf(step), selection.stage, drawn].find((name) => stages.has(name));
  Object.assign(selection, {
    position,
    stage,
    axes: null,
    tab: PICTURE_OF[step.name] ?? selection.usualTab,
  });
  // A notebook's frame has no address to change.
  if (window.top === window) history.replaceState(null, "", `#${position}`);
  showStep();
  showPicture();
}

function move(by, wanted = () => true) {
  for (let at = selection.position + by; trace.steps[at]; at += by) {
    if (!trace.steps[at].element.hidden && wanted(trace.steps[at])) return select(at);
  }
}

function chooseTab(tab) {
  Object.assign(selection, { tab, usualTab: tab });
  showPicture();
}

function showWhole(whole) {
  selection.whole = whole;
  showStep();
}

function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

const matters = (step) => step.changed || step.error;
const KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  j: () => move(1),
  k: () => move(-1),
  ArrowRight: () => move(1, matters),
  ArrowLeft: () => move(-1, matters),
  Home: () => select(0),
  End: () => select(trace.steps.length - 1),
  w: () => showWhole(!selection.whole),
  t: toggleTheme,
  "/": () => byId("filter").focus(),
  ...Object.fromEntries(Object.keys(PICTURES).map((tab, at) => [at + 1, () => chooseTab(tab)])),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape" || event.key === "Enter") event.target.blur();
    if (event.target !== byId("filter") || !/^Arrow(Up|Down)$/.test(event.key)) return;
  }
  if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  }
}

function selectFromAddress() {
  const asked = location.hash ? Number(location.hash.slice(1)) : -1;
  select(trace.steps[asked] ? asked : refusal ? trace.steps.length - 1 : 0);
}

document.title = `${trace.title} · tedsl`;
byId("title").textContent = trace.title;
byId("target").textContent = trace.target;
filled(
  byId("tabs"),
  {},
  Object.keys(PICTURES).map((tab) =>
    html("button", { role: "tab", onclick: () => chooseTab(tab) }, tab),
  ),
);
for (const button of byId("modes").children)
  button.onclick = () => showWhole(button.dataset.mode === "whole");
byId("theme").onclick = toggleTheme;
byId("filter").oninput = filterSteps;
addEventListener("keydown", onKey);
addEventListener("resize", showPicture);
addEventListener("hashchange", selectFromAddress);
listSteps();
selectFromAddress();
