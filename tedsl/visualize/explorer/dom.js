// The trace, and the few ways in which the page makes elements. Text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace").textContent);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) element.append(child);
  }
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (...children) => html("p", { class: "note" }, children);

const scrolling = (label, table) =>
  html("div", { class: "scrolls", tabindex: 0, role: "group", "aria-label": label }, table);

/** Scrolls only `box`, never a notebook around the page, to centre `element` or just to show it. */
function reveal(box, element, centre) {
  const [outer, inner] = [box, element].map((each) => each.getBoundingClientRect());
  if (!centre && inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  box.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  box.scrollLeft += (inner.left + inner.right - outer.left - outer.right) / 2;
}

/** The attributes that make any element a button, for the keyboard as for the mouse. */
function pressable(press) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    press();
  };
  return { role: "button", tabindex: 0, onclick: press, onkeydown };
}

const figure = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
const clipped = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);

/** Keeps the end of a name: that is where the nodes of a network differ. */
const shortened = (name, length) => (name.length > length ? "…" + name.slice(1 - length) : name);

/** Names of at most `length` letters that still differ: each keeps its start and what is its own. */
function apart(names, length) {
  const sorted = [...new Set(names)].sort();
  const common = (a, b = "") => [...a].findIndex((letter, at) => letter !== b[at]);
  const short = new Map(sorted.map((name) => [name, name]));
  const ends = Map.groupBy(sorted, (name) => shortened(name, length));
  sorted.forEach((name) => {
    if (name.length <= length) return;
    if (ends.get(shortened(name, length)).length === 1) return short.set(name, shortened(name, length));
    // Others end alike, so this shows where it first parts from them, and then its end.
    const alike = ends.get(shortened(name, length)).filter((other) => other !== name);
    const own = Math.max(Math.min(...alike.map((other) => common(name, other))) - 3, 0);
    const half = Math.ceil(length / 2);
    short.set(name, `${own ? "…" : ""}${name.slice(own, own + half - Boolean(own))}${shortened(name, length - half)}`);
  });
  const twins = Map.groupBy(sorted, (name) => short.get(name));
  return names.map((name) => (twins.get(short.get(name)).length > 1 ? name : short.get(name)));
}

/** A message, with what it has between backticks as code. */
const prose = (text) => text.split(/`([^`]*)`/).map((part, at) => (at % 2 ? html("code", {}, part) : part));

function inBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const scaled = bytes / 1024 ** power;
  return `${+scaled.toFixed(scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const HUES = [252, 165, 70, 335, 205, 30, 125, 295];

/** One of a few hues, from pale at 0 to deep at 1. Dark text is legible on all of them. */
const shade = (hue, depth) =>
  `oklch(${0.92 - 0.28 * depth} ${0.04 + 0.11 * depth} ${HUES[hue % HUES.length]})`;
