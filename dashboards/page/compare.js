// Several runs on the same charts, with what differs between their specs.

import * as api from "./api.js";
import { Board, COLOURS, nameOf } from "./board.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { addressOf, backLink, badge, card, key, table } from "./widgets.js";

const ALWAYS_DIFFERENT = ["name", "output"];

// A stored spec has one key a line, one level of sections, and lists that go on over further lines.
function keysOf(spec) {
  const keys = new Map();
  let section;
  for (const line of (spec ?? "").replace(/,\n +/g, ", ").split("\n")) {
    const [, indent, name, value] = line.match(/^( *)(\w+): ?(.*)/s) ?? [];
    if (name && !value) section = name;
    else if (name) keys.set(indent ? `${section}.${name}` : name, value);
  }
  return keys;
}

function differences(runs) {
  const specs = runs.map((run) => keysOf(run.spec));
  const names = [...new Set(specs.flatMap((spec) => [...spec.keys()]))];
  return names
    .filter((name) => !ALWAYS_DIFFERENT.includes(name))
    .map((name) => [name, specs.map((spec) => spec.get(name) ?? "–")])
    .filter(([, values]) => new Set(values).size > 1);
}

function comparison(runs) {
  const row = (name, cells) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      cells.map((cell) => h("td", cell)),
    );
  const figure = (name, field, formatValue) =>
    row(
      name,
      runs.map((run) => formatValue(run[field])),
    );
  const heading = (run, i) =>
    h("a", { href: addressOf([run.id]) }, key(`line-${i % COLOURS}`, nameOf(run)));
  const changed = differences(runs);
  const caption = changed.length
    ? "Their specs differ in"
    : "Their specs differ only in name and output";
  const rows = [
    row("State", runs.map(badge)),
    figure("Step", "step", format.whole),
    figure("Loss", "loss", format.loss),
    figure("Validation loss", "validation_loss", format.loss),
    figure("Tokens/s", "tokens_per_s", format.count),
    h("tr.caption", h("th", { colspan: runs.length + 1 }, caption)),
    changed.map(([name, values]) =>
      row(
        h("code", name),
        values.map((value) => h("code", value)),
      ),
    ),
  ];
  return card("Side by side", null, table(["", ...runs.map(heading)], rows));
}

export class CompareView {
  #ids;
  #board = new Board();
  #table = h("div.comparison");

  constructor(ids) {
    this.#ids = ids;
    this.title = `${ids.length} runs compared`;
    const top = h("div", backLink(), h("h1", this.title));
    this.element = h("div.stack", top, this.#table, this.#board.element);
  }

  async refresh() {
    const runs = await Promise.all(this.#ids.map((id) => api.getJson(id)));
    fill(this.#table, comparison(runs));
    await this.#board.show(runs);
  }

  draw() {
    this.#board.draw();
  }

  destroy() {
    this.#board.destroy();
  }
}
