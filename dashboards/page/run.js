// One run: is it learning, is it fast, when does it end, and if it stopped, why.

import * as api from "./api.js";
import { Board } from "./board.js";
import * as curves from "./curves.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { attemptsPanel, LogPanel, ranksPanel, specPanel } from "./panels.js";
import * as widgets from "./widgets.js";

const QUIET_SECONDS = 60;
const QUIET_STEPS = 10;

function tile(title, value, detail) {
  return h("div.card.tile", h("dt", title), h("dd", value), h("dd.muted", detail));
}

function timeTile(run) {
  if (run.state === "running") {
    const end =
      run.seconds_left == null ? "starting" : `ends at ${format.date(run.now + run.seconds_left)}`;
    return tile("Time left", format.duration(run.seconds_left), end);
  }
  if (run.state === "queued")
    return tile("Submitted", format.date(run.submitted_at), "not running yet");
  return tile(
    run.state === "succeeded" ? "Finished" : "Stopped",
    format.date(run.ended_at),
    `${format.duration(run.now - run.ended_at)} ago`,
  );
}

function tilesOf(run) {
  const mfu = run.mfu == null ? "" : `, ${format.percent(run.mfu)} MFU`;
  const saved = run.checkpointed_at != null;
  const validation =
    run.validation_loss == null
      ? "no validation yet"
      : `validation ${format.loss(run.validation_loss)}`;
  return [
    tile("Loss", format.loss(run.loss), validation),
    tile(
      "Tokens per second",
      format.count(run.tokens_per_s),
      run.step_ms == null ? "no step yet" : `${format.milliseconds(run.step_ms)} a step${mfu}`,
    ),
    timeTile(run),
    tile("Goodput", format.percent(curves.goodput(run)), "time spent on kept steps"),
    tile(
      "Last checkpoint",
      saved ? `step ${format.whole(run.checkpoint_step)}` : "–",
      saved ? `${format.duration(run.now - run.checkpointed_at)} ago` : "none yet",
    ),
  ];
}

function noticesOf(run) {
  const notice = (state, title, text) =>
    h(`p.notice.${state}`, h("b", `${title} `), widgets.prose(text));
  const titles = {
    queued: "Queued:",
    failed: "Failed:",
    cancelled: "Cancelled:",
    paused: "Paused:",
  };
  const quiet = run.now - Math.max(run.advanced_at, run.started_at);
  const isQuiet =
    run.state === "running" && quiet > QUIET_SECONDS + (QUIET_STEPS * run.step_ms) / 1000;
  return [
    run.reason && run.state in titles && notice(run.state, titles[run.state], run.reason),
    isQuiet && notice("paused", "Quiet:", `no step for ${format.duration(quiet)}`),
    run.incident && widgets.isActive(run) && notice("paused", "Last incident:", run.incident),
  ];
}

function factsOf(run) {
  const facts = [
    widgets.label(run),
    run.owner,
    format.plural(run.ranks, "rank"),
    run.slurm_id && `Slurm job ${run.slurm_id}${run.nodes && ` on ${run.nodes}`}`,
    run.output,
  ];
  return facts.filter(Boolean).join(" · ");
}

function actionsOf(run) {
  if (!run.is_yours) return [];
  if (!widgets.isJob(run)) return ["hide"];
  if (widgets.isActive(run)) {
    return { running: ["pause", "cancel"], paused: ["cancel"] }[run.wanted_state] ?? [];
  }
  return { paused: ["resume", "cancel"], failed: ["resume"] }[run.state] ?? [];
}

export class RunView {
  #id;
  #spec;
  #board = new Board();
  #log = new LogPanel();
  #parts = Object.fromEntries(
    ["heading", "facts", "notices", "refusal", "progress", "ranks", "attempts", "spec"].map(
      (name) => [name, h(`div.${name}`)],
    ),
  );
  #actions = h("div.actions");
  #tiles = h("dl.tiles");
  #files = h(
    "div.stack",
    this.#board.element,
    this.#parts.ranks,
    this.#parts.attempts,
    h("div.texts", this.#log.element, this.#parts.spec),
  );
  #private = widgets.emptyState(
    "Its files are its owner's",
    "Only they can see its charts and log, by giving its run folder to `bt dashboard`.",
  );

  constructor(id) {
    const { heading, facts, refusal, notices, progress } = this.#parts;
    const top = h("div.headline", h("div", widgets.backLink(), heading, facts), this.#actions);
    refusal.role = "alert";
    this.#id = id;
    this.element = h(
      "div.stack",
      { hidden: true },
      top,
      refusal,
      notices,
      progress,
      this.#tiles,
      this.#files,
      this.#private,
    );
  }

  async #act(action) {
    if (action === "cancel" && !confirm("Cancel this job for good? Its run folder stays.")) return;
    try {
      await api.act(this.#id, action);
      fill(this.#parts.refusal);
      if (action === "hide") location.hash = "";
      else await this.refresh();
    } catch (error) {
      fill(
        this.#parts.refusal,
        h("p.notice.failed", h("b", `Cannot ${action}: `), widgets.prose(error.message)),
      );
    }
  }

  #button(action) {
    const style = { resume: ".primary", cancel: ".danger" }[action] ?? "";
    const text = action === "hide" ? "Remove from the list" : format.sentence(action);
    return h(`button${style}`, { onclick: () => this.#act(action) }, text);
  }

  #showRecord(run) {
    const parts = this.#parts;
    const steps = `step ${format.whole(run.step)} of ${format.whole(run.steps)}`;
    this.title = `${run.name}: ${run.state === "running" ? format.loss(run.loss) : run.state}`;
    fill(parts.heading, h("h1", run.name), widgets.badge(run));
    fill(parts.facts, factsOf(run));
    fill(parts.notices, noticesOf(run));
    fill(parts.progress, widgets.progressBar(run), h("span", steps));
    fill(
      this.#actions,
      actionsOf(run).map((action) => this.#button(action)),
    );
    this.#files.hidden = !run.is_yours;
    this.#private.hidden = run.is_yours;
    this.element.hidden = false;
  }

  async refresh() {
    const run = await api.getJson(this.#id);
    const charted = run.is_yours && this.#board.show([run]); // fetches while the rest is built
    this.#showRecord(run);
    if (!this.#tiles.hasChildNodes()) fill(this.#tiles, tilesOf(run));
    if (run.is_yours) {
      await charted;
      fill(this.#parts.ranks, ranksPanel(run));
      fill(this.#parts.attempts, attemptsPanel(run));
      if (this.#spec !== run.spec) fill(this.#parts.spec, specPanel(run));
      this.#spec = run.spec;
      await this.#log.show(run);
    }
    fill(this.#tiles, tilesOf(run));
  }

  draw() {
    this.#board.draw();
  }

  destroy() {
    this.#board.destroy();
  }
}
