// Small pieces that several views use.

import { h } from "./dom.js";

export const isActive = (run) => run.state === "queued" || run.state === "running";
export const isJob = (run) => typeof run.id === "number";
export const label = (run) => (isJob(run) ? `job ${run.id}` : "folder");
export const addressOf = (ids) => `#runs=${ids.join(",")}`;

export function badge(run) {
  const verb = { paused: "pausing", cancelled: "cancelling" }[run.wanted_state];
  return h(`span.badge.${run.state}`, (isActive(run) && verb) || run.state);
}

export function progressBar(run) {
  const percent = Math.min((100 * run.step) / Math.max(run.steps, 1), 100);
  return h(
    `div.bar.${run.state}`,
    { role: "progressbar", "aria-label": "Steps done", "aria-valuenow": Math.floor(percent) },
    h("div", { style: { width: `${percent.toFixed(1)}%` } }),
  );
}

// Heights go by the square root, or the fall of the first steps would flatten all that follows.
export function sparkline(values) {
  if (values.length < 2) return null;
  const least = Math.min(...values);
  const span = Math.max(...values) - least || 1;
  const point = (value, i) =>
    `${(72 * i) / (values.length - 1)},${22 - 20 * Math.sqrt((value - least) / span)}`;
  return h(
    "svg.sparkline",
    { viewBox: "0 0 72 24", "aria-hidden": "true" },
    h("polyline", { points: values.map(point).join(" ") }),
  );
}

// The service's messages put commands between backticks.
export function prose(text) {
  return text.split("`").map((part, i) => (i % 2 ? h("code", part) : part));
}

export function card(title, aside, ...body) {
  return h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), body);
}

export function key(colourClass, text) {
  return h("span.key", h(`i.${colourClass}`), text);
}

export function table(headings, rows) {
  const head = h(
    "tr",
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("div.scroll", { tabindex: 0 }, h("table", h("thead", head), h("tbody", rows)));
}

export function emptyState(title, text, ...more) {
  return h("div.card.empty", h("h2", title), h("p", prose(text)), more);
}

export const backLink = () => h("a.back", { href: "#" }, "← All runs");
