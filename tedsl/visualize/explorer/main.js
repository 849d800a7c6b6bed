// The list of steps, what is selected, and the keys.

const PICTURES = {
  Order: orderPicture,
  Stages: graphPicture,
  Memory: memoryPicture,
  Loops: loopsPicture,
  Time: timePicture,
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

// What the reader has chosen. `pinned` is a stage to draw at every step, and `axes` are its axes.
// `kept` is a stage from an earlier step, where this one has none, and `loop` a hot loop's rank.
const DEFAULTS = { tab: null, pinned: null, kept: null, axes: null, loop: 0, whole: false, theme: null, filter: "" };
const selection = { ...DEFAULTS, position: 0 };
const isTimed = trace.steps.some((step) => step.seconds);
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
  const broken = step.refusedCalls?.find((each) => each.stage);
  if (broken) return broken.stage;
  if (step.kind === "schedule") return step.stage;
  if (step.kind === "declare") return step.stages.at(-1)?.[0];
  return step.edits?.flatMap((edit) => edit.sections).at(-1)?.[0];
}

function listSteps() {
  let [group, stage] = [null, null];
  const stages = [...new Set(trace.steps.map((step) => step.stage).filter(Boolean))];
  const short = new Map(apart(stages, 30).map((name, at) => [stages[at], name]));
  const entry = (step, position) => {
    const marks = (step.edits ?? []).map((edit) => edit.marks).join("");
    const [added, removed] = ["+", "-"].map((mark) => marks.split(mark).length - 1);
    const state = step.error ? "refused" : step.blamed ? "blamed" : step.changed ? "" : "unchanged";
    const headings = [
      GROUPS[step.kind] !== group && html("h2", {}, (group = GROUPS[step.kind])),
      step.call && step.stage !== stage && html("div", { class: "stage", title: (stage = step.stage) }, short.get(stage)),
    ];
    step.words = [step.call ?? labelOf(step), step.stage, step.call && step.summary, step.remarks?.join(" ")]
      .join(" ")
      .toLowerCase();
    const onclick = () => {
      select(position);
      unfoldSteps(false);
    };
    step.element = html(
      "div",
      { class: `step ${state}`, id: `step${position}`, role: "option", title: step.call, onclick },
      (step.remarks || step.refusedCalls) && html("span", { class: "remarked", title: "Has remarks" }, "!"),
      labelOf(step),
      html(
        "span",
        { class: "detail" },
        step.error ? "refused" : step.call?.match(/\.\w+\((.*)\)$/s)?.[1],
      ),
      step.seconds && html("span", { class: "figures" }, duration(step.seconds)),
      step.kind === "pass" && added > 0 && html("span", { class: "plus" }, `+${added}`),
      step.kind === "pass" && removed > 0 && html("span", { class: "minus" }, `−${removed}`),
    );
    return [headings, step.element];
  };
  filled(byId("steps"), {}, trace.steps.map(entry));
}

/** A word matches a call, a stage, a reason or a remark. Or else a line, if it is written as `:12` or `file.py:12`. */
function filterSteps() {
  const words = selection.filter.toLowerCase().split(/\s+/);
  const matches = (step, word) =>
    /:\d+$/.test(word) && step.location?.includes(":")
      ? step.location.toLowerCase().endsWith(word)
      : step.words.includes(word);
  for (const step of trace.steps) step.element.hidden = !words.every((word) => matches(step, word));
  byId("unmatched").hidden = trace.steps.some((step) => !step.element.hidden);
  let isEmpty = true;
  for (const element of [...byId("steps").children].reverse()) {
    if (element.matches(".step")) isEmpty &&= element.hidden;
    if (element.matches(".stage")) [element.hidden, isEmpty] = [isEmpty, true];
    if (element.matches("h2")) isEmpty = true;
  }
  isEmpty = true;
  for (const element of [...byId("steps").children].reverse()) {
    if (element.matches(".step")) isEmpty &&= element.hidden;
    if (element.matches("h2")) [element.hidden, isEmpty] = [isEmpty, true];
  }
}

function showPicture() {
  const [picture, step] = [byId("picture"), trace.steps[selection.position]];
  const tab = selection.tab ?? PICTURE_OF[step.name] ?? (isTimed && step.kind === "declare" ? "Time" : "Order");
  for (const each of byId("tabs").children)
    each.setAttribute("aria-selected", each.textContent === tab);
  const stages = stagesAfter(selection.position);
  const drawn = [...stages.keys()].findLast((name) => "space" in stages.get(name));
  const present = (...names) => names.find((name) => stages.has(name));
  selection.stage = present(selection.pinned, subjectOf(step), selection.stage, drawn);
  const isImplied = selection.stage === present(selection.pinned, subjectOf(step), drawn);
  selection.kept = isImplied ? null : selection.stage;
  const view = {
    ...selection,
    loop: trace.inner[selection.loop],
    step,
    stages,
    previous: stagesAfter(selection.position - 1),
    width: Math.min(Math.max(picture.clientWidth - 40, 200), 640),
    choose: (changes) => {
      Object.assign(selection, changes);
      showPicture();
    },
    showLoop: (loop) => {
      selection.loop = trace.inner.indexOf(loop);
      select(trace.steps.length - 1);
    },
    showStep: (chosen) => {
      selection.tab = tab;
      select(trace.steps.indexOf(chosen));
    },
  };
  // The picture is made anew, so the control that had the focus must get it back.
  const focused = picture.contains(document.activeElement) && document.activeElement;
  picture.replaceChildren();
  filled(picture, {}, [PICTURES[tab](view)]);
  if (focused) {
    const label = focused.getAttribute("aria-label");
    const controls = [...picture.querySelectorAll("[aria-label]")];
    const same = controls.find((each) => each.getAttribute("aria-label") === label);
    (same ?? picture).focus({ preventScroll: true });
  }
  writeAddress();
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
  byId("error").textContent = step.error ?? (step.blamed ? refusal : "");
  byId("error").hidden = !step.error && !step.blamed;
  const remark = ([subject, message]) => html("li", {}, html("b", {}, subject), " ", prose(message));
  const tried = (step.refusedCalls ?? []).map((each) => [`${each.call} was refused (${each.location}):`, each.message]);
  byId("remarks").replaceChildren(...[...(step.remarks ?? []), ...tried].map(remark));
  byId("remarks").hidden = !step.remarks && !step.refusedCalls;
  byId("modes").hidden = !step.changed || step.kind === "declare" || step.kind === "llvm";
  const [changes, whole] = byId("modes").children;
  changes.textContent = step.kind === "asm" ? "Inner loops" : "Changes";
  changes.setAttribute("aria-pressed", !selection.whole);
  whole.setAttribute("aria-pressed", selection.whole);
  showCode(selection.position, selection.whole, trace.inner[selection.loop]);
}

function select(position) {
  const step = trace.steps[position];
  trace.steps[selection.position].element.setAttribute("aria-selected", false);
  step.element.setAttribute("aria-selected", true);
  reveal(byId("steps"), step.element, false);
  byId("steps").setAttribute("aria-activedescendant", step.element.id);
  selection.position = position;
  showStep();
  showPicture();
}

function move(by, wanted = () => true, from = selection.position) {
  for (let at = from + by; trace.steps[at]; at += by) {
    if (!trace.steps[at].element.hidden && wanted(trace.steps[at])) return select(at);
  }
}

function chooseTab(tab) {
  selection.tab = tab;
  showPicture();
}

function showWhole(whole) {
  selection.whole = whole;
  showStep();
  writeAddress();
}

function toggleTheme() {
  const isDark = selection.theme
    ? selection.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.style.colorScheme = selection.theme = isDark ? "light" : "dark";
  writeAddress();
}

/** In a narrow window, the list of steps takes the place of all else while it is open. */
function unfoldSteps(isOpen) {
  const wasOpen = document.body.classList.contains("unfolded");
  document.body.classList.toggle("unfolded", isOpen);
  byId("unfold").setAttribute("aria-expanded", isOpen);
  if (isOpen === wasOpen) return;
  select(selection.position);
  if (!isOpen) byId("unfold").focus();
}

const matters = (step) => step.changed || step.error || step.remarks;
const KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  j: () => move(1),
  k: () => move(-1),
  ArrowRight: () => move(1, matters),
  ArrowLeft: () => move(-1, matters),
  Home: () => move(1, undefined, -1),
  End: () => move(-1, undefined, trace.steps.length),
  w: () => showWhole(!selection.whole),
  t: toggleTheme,
  "/": () => {
    if (byId("unfold").checkVisibility()) unfoldSteps(true);
    byId("filter").focus();
  },
  ...Object.fromEntries(Object.keys(PICTURES).map((tab, at) => [at + 1, () => chooseTab(tab)])),
};

function onKey(event) {
  const { target, key } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape" && document.body.classList.contains("unfolded")) return unfoldSteps(false);
  // A table that is too wide scrolls by the arrow keys.
  if (target.matches(".scrolls") && key.startsWith("Arrow")) return;
  if (target === byId("filter")) {
    if (key === "Enter" && trace.steps[selection.position].element.hidden) KEYS.Home();
    if (key === "Enter" || key === "Escape") {
      event.preventDefault();
      byId("steps").focus();
    }
    // With Shift, Home and End select the filter's text.
    if (event.shiftKey || !["ArrowUp", "ArrowDown", "Home", "End"].includes(key)) return;
  } else if (target.matches("input, select")) {
    return;
  } else if (target === byId("steps") && key === "Enter") {
    event.preventDefault();
    unfoldSteps(false);
  }
  if (Object.hasOwn(KEYS, key)) {
    event.preventDefault();
    KEYS[key]();
  }
}

/** The address is the step's number, and then each choice that is not the default. */
function writeAddress() {
  const chosen = Object.keys(DEFAULTS).filter((name) => selection[name] !== DEFAULTS[name]);
  const options = new URLSearchParams(chosen.map((name) => [name, selection[name]]));
  const address = `#${selection.position}${chosen.length ? `&${options}` : ""}`;
  // A notebook's frame has no address to change.
  if (window.top === window && address !== location.hash) history.replaceState(null, "", address);
}

function readAddress() {
  const [number, ...rest] = location.hash.slice(1).split("&");
  const options = new URLSearchParams(rest.join("&"));
  const oneOf = (name, known) => known.find((each) => each === options.get(name)) ?? null;
  const axes = options.get("axes")?.split(",");
  Object.assign(selection, {
    tab: oneOf("tab", Object.keys(PICTURES)),
    theme: oneOf("theme", ["light", "dark"]),
    pinned: options.get("pinned"),
    stage: options.get("kept"),
    loop: trace.inner[options.get("loop")]?.lines ? Number(options.get("loop")) : 0,
    axes: new Set(axes).size === 2 ? axes.slice(0, 2) : null,
    whole: options.has("whole"),
    filter: options.get("filter") ?? "",
  });
  document.documentElement.style.colorScheme = selection.theme ?? "";
  byId("filter").value = selection.filter;
  filterSteps();
  const asked = /^\d+$/.test(number) && trace.steps[Number(number)];
  select(asked ? Number(number) : refusal ? trace.steps.length - 1 : 0);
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
byId("unfold").onclick = () => unfoldSteps(!document.body.classList.contains("unfolded"));
[...byId("turn").children].forEach((button, at) => (button.onclick = () => move(2 * at - 1)));
byId("filter").oninput = () => {
  selection.filter = byId("filter").value;
  filterSteps();
  writeAddress();
};
addEventListener("keydown", onKey);
addEventListener("resize", () => {
  showStep();
  showPicture();
});
addEventListener("hashchange", readAddress);
listSteps();
readAddress();
