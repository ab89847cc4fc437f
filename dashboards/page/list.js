// All runs, with search, filter and order.

import * as api from "./api.js";
import { COLOURS } from "./board.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import * as widgets from "./widgets.js";

const STATES = ["running", "queued", "paused", "failed", "succeeded", "cancelled"];
const HEADINGS = [
  "",
  "Run",
  "State",
  "Progress",
  "Time left",
  "Loss",
  "Validation loss",
  "Tokens/s",
  "Owner",
  "Submitted",
];
const ROWS_AT_A_TIME = 100;
const STOPPED_AT_FIRST = 200;
const STOPPED_WHEN_RANKED = 1000;
const SPARKLINE_SECONDS = 5;

// These outlast a visit to a run.
const chosen = new Set();
const filter = { words: "", state: null, order: "urgency" };

function matches(run) {
  const text = [run.id, run.name, run.owner, run.state, run.reason, run.slurm_id, run.output];
  const haystack = text.join(" ").toLowerCase();
  return filter.words
    .toLowerCase()
    .split(/\s+/)
    .every((word) => haystack.includes(word));
}

function byUrgency(a, b) {
  const rank = (run) => (widgets.isActive(run) ? STATES.indexOf(run.state) : STATES.length);
  return rank(a) - rank(b) || (b.ended_at ?? b.submitted_at) - (a.ended_at ?? a.submitted_at);
}

// Runs that lack the value come last.
const lowestFirst = (field) => (a, b) =>
  (a[field] ?? Infinity) - (b[field] ?? Infinity) || byUrgency(a, b);

const ORDERS = {
  urgency: ["Active, then newest", byUrgency],
  validation_loss: ["Lowest validation loss", lowestFirst("validation_loss")],
  loss: ["Lowest loss", lowestFirst("loss")],
  name: ["Name", (a, b) => a.name.localeCompare(b.name, "en", { numeric: true })],
};

class Row {
  #losses = [];
  #sampled = { step: 0, at: 0 };
  #cells = HEADINGS.map(() => h("td"));
  #tick = h("input", { type: "checkbox" });
  element = h("tr", this.#cells);

  constructor(id, onChoice) {
    this.#tick.checked = chosen.has(id);
    this.#tick.onchange = () => {
      chosen[this.#tick.checked ? "add" : "delete"](id);
      onChoice();
    };
    this.#cells[0].append(this.#tick);
  }

  async sample(run) {
    const isFresh = Date.now() < this.#sampled.at + 1000 * SPARKLINE_SECONDS;
    if (!run.is_yours || run.step === this.#sampled.step || isFresh) return;
    this.#sampled = { step: run.step, at: Date.now() };
    this.#losses = await api.getJson(run.id, "sparkline");
    this.show(run);
  }

  show(run) {
    const why = run.reason.split(";")[0]; // what follows is the remedy
    this.#tick.ariaLabel = `Compare ${run.name}`;
    this.#tick.disabled = !run.is_yours;
    const contents = [
      [
        h("a.name", { href: widgets.addressOf([run.id]) }, run.name),
        h("span.muted", widgets.label(run)),
        why && h(`div.why.${run.state}`, { title: run.reason }, widgets.prose(why)),
      ],
      widgets.badge(run),
      [
        widgets.progressBar(run),
        h("small", `${format.whole(run.step)} / ${format.whole(run.steps)}`),
      ],
      run.seconds_left != null && format.duration(run.seconds_left),
      run.loss != null && h("div.beside", format.loss(run.loss), widgets.sparkline(this.#losses)),
      run.validation_loss != null && format.loss(run.validation_loss),
      run.state === "running" && format.count(run.tokens_per_s),
      run.owner,
      format.date(run.submitted_at),
    ];
    contents.forEach((content, i) => fill(this.#cells[i + 1], content));
  }
}

export class ListView {
  title = "Runs";
  #runs = [];
  #rows = new Map();
  #rowsWanted = ROWS_AT_A_TIME;
  #stoppedWanted = STOPPED_AT_FIRST;
  #search = h("input", {
    type: "search",
    value: filter.words,
    placeholder: "Search names, owners, reasons (press /)",
    "aria-label": "Search",
    oninput: (event) => this.#narrow({ words: event.target.value }),
  });
  #chips = [null, ...STATES].map((state) =>
    h("button.chip", { onclick: () => this.#narrow({ state }) }),
  );
  #order = h(
    "select",
    { "aria-label": "Sort by", oninput: (event) => this.#sortBy(event.target.value) },
    Object.entries(ORDERS).map(([value, [title]]) =>
      h("option", { value, selected: value === filter.order }, title),
    ),
  );
  #compare = h("button.primary", {
    onclick: () => (location.hash = widgets.addressOf([...chosen])),
  });
  #table = h("div.card.runs", widgets.table(HEADINGS, []));
  #tools = h("div.tools", this.#search, h("div.chips", this.#chips), this.#order, this.#compare);
  #nothing = h("div");
  #more = h("button", { onclick: () => this.#showMore() }, "Show more");
  element = h(
    "div.stack",
    { hidden: true },
    h("h1", "Runs"),
    this.#tools,
    this.#table,
    this.#nothing,
    this.#more,
  );

  #narrow(change) {
    Object.assign(filter, change);
    this.draw();
  }

  #sortBy(order) {
    this.#narrow({ order });
    this.refresh().catch(() => {}); // the next refresh reports it
  }

  // A ranking must cover the largest sweep, not only the newest jobs.
  #stoppedAsked() {
    return Math.max(this.#stoppedWanted, filter.order === "urgency" ? 0 : STOPPED_WHEN_RANKED);
  }

  #showMore() {
    this.#rowsWanted += ROWS_AT_A_TIME;
    if (this.#hasOlder()) this.#stoppedWanted = 2 * this.#stoppedAsked();
    this.refresh();
  }

  #hasOlder() {
    const stopped = this.#runs.filter((run) => widgets.isJob(run) && !widgets.isActive(run));
    return stopped.length >= this.#stoppedAsked();
  }

  #drawTools(found) {
    [null, ...STATES].forEach((state, i) => {
      const count = found.filter((run) => !state || run.state === state).length;
      const chip = this.#chips[i];
      fill(chip, format.sentence(state ?? "all"), h("b", format.whole(count)));
      chip.ariaPressed = state === filter.state;
      chip.hidden = !count && state !== filter.state;
    });
    this.#compare.disabled = chosen.size < 2 || chosen.size > COLOURS;
    this.#compare.title = `Tick 2 to ${COLOURS} runs`;
    fill(this.#compare, chosen.size ? `Compare ${chosen.size}` : "Compare");
  }

  #rowFor(run) {
    if (!this.#rows.has(run.id)) this.#rows.set(run.id, new Row(run.id, () => this.draw()));
    const row = this.#rows.get(run.id);
    row.show(run);
    row.sample(run).catch(() => {}); // a row can do without it
    return row.element;
  }

  draw() {
    const found = this.#runs.filter(matches).sort(ORDERS[filter.order][1]);
    const listed = found.filter((run) => !filter.state || run.state === filter.state);
    const rows = listed.slice(0, this.#rowsWanted).map((run) => this.#rowFor(run));
    const body = this.#table.querySelector("tbody");
    if (rows.length !== body.rows.length || rows.some((row, i) => row !== body.rows[i])) {
      const focused = document.activeElement;
      body.replaceChildren(...rows);
      focused.focus({ preventScroll: true });
    }
    this.#drawTools(found);
    this.element.hidden = false;
    this.#tools.hidden = !this.#runs.length;
    this.#table.hidden = !rows.length;
    this.#more.hidden = rows.length === listed.length && !this.#hasOlder();
    const welcome =
      "Submit one with `bt-submit job.yaml`, and it appears here. For a folder that `bt train` made, run `bt dashboard FOLDER`.";
    fill(
      this.#nothing,
      !this.#runs.length && widgets.emptyState("No runs yet", welcome),
      this.#runs.length > 0 &&
        !rows.length &&
        widgets.emptyState("No run matches", "Try fewer words, or another state."),
    );
  }

  async refresh() {
    this.#runs = await api.listRuns(this.#stoppedAsked());
    this.draw();
  }
}
