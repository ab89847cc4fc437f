// Chooses which of the runs' named metrics are charted. There may be thousands, so they are
// grouped by the prefix before the first "/", filtered, and shown a page at a time.
import { fill, h } from "./dom.js";
import * as format from "./format.js";

const PAGE_SIZE = 12; // the most that one request for curves may name
const collator = new Intl.Collator("en", { numeric: true });

// With its slash, so that no group is taken for that of the names that have none.
export const groupOf = (name) => name.slice(0, name.indexOf("/") + 1);
export const titleOfGroup = (group) => group || "Ungrouped";

// The objective's own metrics and those of validation are few, and are looked at first.
function byGroup(a, b) {
  const rank = (name) => (!groupOf(name) ? 0 : name.startsWith("validation") ? 1 : 2);
  return rank(a) - rank(b) || collator.compare(groupOf(a), groupOf(b)) || collator.compare(a, b);
}

export class MetricChooser {
  #names = [];
  #page = 0;
  #group = h("select", { "aria-label": "Group of metrics" });
  #words = h("input", {
    type: "search",
    placeholder: "Filter by name",
    "aria-label": "Filter metrics",
  });
  #count = h("span.hint");
  #previous = h("button", "Previous");
  #next = h("button", "Next");
  element = h(
    "div.tools",
    h("h2", "Named metrics"),
    this.#group,
    this.#words,
    this.#count,
    this.#previous,
    this.#next,
  );

  constructor(onChange) {
    const turnTo = (page) => {
      this.#page = page;
      onChange();
    };
    this.#group.oninput = this.#words.oninput = () => turnTo(0);
    this.#previous.onclick = () => turnTo(this.#page - 1);
    this.#next.onclick = () => turnTo(this.#page + 1);
  }

  #offer(names) {
    const known = new Set(this.#names);
    if (names.size === known.size && [...names].every((name) => known.has(name))) return;
    this.#names = [...names].sort(byGroup);
    const counts = new Map();
    for (const group of this.#names.map(groupOf)) counts.set(group, (counts.get(group) ?? 0) + 1);
    const chosen = this.#group.value;
    fill(
      this.#group,
      h("option", { value: "*" }, `All groups (${names.size})`),
      [...counts].map(([group, count]) =>
        h("option", { value: group }, `${titleOfGroup(group)} (${count})`),
      ),
    );
    this.#group.value = known.size && counts.has(chosen) ? chosen : "*";
  }

  // The names on the present page, of those that any of the runs has.
  choose(runs) {
    this.#offer(new Set(runs.flatMap((run) => run.series.named_metrics)));
    const words = this.#words.value.toLowerCase().split(/\s+/);
    const found = this.#names.filter(
      (name) =>
        ["*", groupOf(name)].includes(this.#group.value) &&
        words.every((word) => name.toLowerCase().includes(word)),
    );
    const pages = Math.ceil(found.length / PAGE_SIZE);
    this.#page = Math.max(Math.min(this.#page, pages - 1), 0);
    const first = this.#page * PAGE_SIZE;
    const shown = found.slice(first, first + PAGE_SIZE);
    const place = `${first + 1}–${first + shown.length} of ${format.whole(found.length)}`;
    fill(this.#count, shown.length ? place : "No metric matches");
    this.#previous.disabled = this.#page === 0;
    this.#next.disabled = this.#page >= pages - 1;
    this.element.hidden = !this.#names.length;
    return shown;
  }
}
