// Building and formatting. Every string becomes a text node, so nothing from a caller or a plan is ever markup.

/** `el("td.number.muted", child, ...)`. Children may be nested in arrays; false and null are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export function titled(title, element) {
  element.title = title;
  return element;
}

/** Places an element on a track. `from` and `to` are shares of the track's width. */
export function placed(element, from, to = from) {
  const clamp = (share) => Math.min(Math.max(share, 0), 1) * 100;
  element.style.left = `${clamp(from)}%`;
  element.style.width = `${clamp(to) - clamp(from)}%`;
  return element;
}

export function table(headings, rows) {
  const heads = headings.map((heading) => (typeof heading === "string" ? el("th", heading) : heading));
  return el("table", el("thead", el("tr", heads)), el("tbody", rows));
}

export function number(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: Math.abs(value) < 10 ? 1 : 0 });
}

export function ms(value) {
  return `${number(value)} ms`;
}

/** Never rounded to 0% or 100%, which would hide the one run that failed. */
export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  const isFine = share < 0.1 || (share > 0.95 && share < 1);
  const shown = isFine ? Math.min(Math.round(share * 1000), 999) / 10 : Math.round(share * 100);
  return `${shown.toLocaleString("en-US")}%`;
}

/** The class that gives a stage the same colour everywhere. */
export function hue(pipeline, stage) {
  const position = pipeline.stages.findIndex((each) => each.name === stage);
  return position < 0 ? "hue-none" : `hue-${position % 6}`;
}

/** Leaves alone what somebody is selecting, such as an id to copy. */
export function show(id, ...children) {
  const target = document.getElementById(id);
  const selection = getSelection();
  if (selection.isCollapsed || !target.contains(selection.anchorNode)) {
    target.replaceChildren(...el("div", children).childNodes);
  }
}

export function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}
