// What a run's view has below its charts: ranks, attempts, the log and the spec.

import * as api from "./api.js";
import * as curves from "./curves.js";
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { card, key, prose, table } from "./widgets.js";

const PARTS = ["compute", "waiting", "data"];
const RANKS_SHOWN = 32;
const LOG_BYTES_SHOWN = 200_000;
const EXIT_STOPPED = 75;

const stepMs = (rank) => PARTS.reduce((sum, part) => sum + rank[`${part}_ms`], 0);

function rankRow(rank, longest, isStraggler) {
  const times = PARTS.map((part) => `${part} ${format.milliseconds(rank[`${part}_ms`])}`);
  const pieces = PARTS.map((part) =>
    h(`i.${part}`, { style: { width: `${((100 * rank[`${part}_ms`]) / longest).toFixed(1)}%` } }),
  );
  return h(
    "li",
    h(
      "span",
      h("b", `rank ${rank.number}`),
      " ",
      h("span.muted", rank.host),
      " ",
      isStraggler && h("span.badge.paused", "straggler"),
    ),
    h("div.split", pieces),
    h("small", times.join(" · ")),
  );
}

// Of many ranks, those that wait least are the ones that hold the rest up.
export function ranksPanel({ rank_times: times }) {
  if (!times) return null;
  const all = times.ranks.map((rank, number) => ({ ...rank, number }));
  const shown = [...all].sort((a, b) => a.waiting_ms - b.waiting_ms).slice(0, RANKS_SHOWN);
  const longest = Math.max(...shown.map(stepMs));
  const rows = shown
    .sort((a, b) => a.number - b.number)
    .map((rank) => rankRow(rank, longest, rank.number === times.straggler));
  const [first, last] = [times.first_step, times.last_step].map(format.whole);
  const notes = [
    first === last ? `Step ${last}.` : `The mean of steps ${first} to ${last}.`,
    all.length > shown.length && ` Of ${all.length} ranks, the ${shown.length} that wait least.`,
    times.straggler != null &&
      ` The others wait for rank ${times.straggler} for ${format.percent(times.straggling)} of a step.`,
  ];
  const legend = h(
    "div.legend",
    PARTS.map((part) => key(part, part)),
  );
  return card("Step time by rank", legend, h("ul.ranks", rows), h("p.note", notes));
}

function outcomeOf(attempt, isCurrent) {
  if (attempt.exit_status == null) {
    return isCurrent ? ["running", "running"] : ["failed", "ended with no exit record"];
  }
  if (attempt.exit_status === 0) return ["succeeded", "finished"];
  const state = attempt.exit_status === EXIT_STOPPED ? "paused" : "failed";
  return [state, attempt.cause || "stopped by a signal"];
}

export function attemptsPanel(run) {
  const attempts = curves.attemptsOf(run);
  if (!attempts.length) return null;
  const rows = attempts.map((attempt, i) => {
    const isCurrent = run.state === "running" && i + 1 === attempts.length;
    const [state, cause] = outcomeOf(attempt, isCurrent);
    const last = isCurrent ? Math.max(run.step, attempt.last_step) : attempt.last_step;
    const cells = [
      `${i + 1}`,
      format.date(attempt.started_at),
      format.duration(curves.secondsOf(attempt, run)),
      attempt.device ? `${format.whole(attempt.first_step)} → ${format.whole(last)}` : "–",
      [
        attempt.device ? `${attempt.ranks} × ${attempt.device}` : "–",
        attempt.slurm_id && `, Slurm job ${attempt.slurm_id}`,
      ],
    ];
    return h(
      "tr",
      cells.map((cell) => h("td", cell)),
      h("td.cause", h(`i.dot.${state}`), prose(cause)),
    );
  });
  return card(
    "Attempts",
    null,
    table(["#", "Started", "Took", "Steps", "On", "Outcome"], rows.reverse()),
  );
}

export function specPanel(run) {
  if (!run.spec) return null;
  const lines = run.spec
    .trimEnd()
    .split("\n")
    .map((line) => {
      const [, name, value] = line.match(/^( *\w+:)?(.*)/s);
      return h("div", h("span.muted", name), value);
    });
  return card("Spec", null, h("pre", { tabindex: 0 }, lines));
}

function logLine(line) {
  const kind = line.match(/^(?:[\d-]+ [\d:]+ )?(error|warning|---)/)?.[1];
  const style = { error: ".failed", warning: ".paused", "---": ".heading" }[kind] ?? "";
  return h(`div${style}`, line || " ");
}

export class LogPanel {
  #run;
  #text = h("pre", { tabindex: 0 }, h("span.muted", "Nothing has been written yet."));
  #download = async () =>
    api.save(`${this.#run.name}.log`, [await api.getText(this.#run.id, "log")]);
  element = card("Log", h("button.quiet", { onclick: this.#download }, "Download"), this.#text);

  // It follows the end, unless the reader has scrolled away or selected something.
  async show(run) {
    const box = this.#text;
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const isSelected = !getSelection().isCollapsed && box.contains(getSelection().anchorNode);
    if (run.log_bytes === this.#run?.log_bytes || isSelected) return;
    const from = Math.max(run.log_bytes - LOG_BYTES_SHOWN, 0);
    const lines = (await api.getText(run.id, "log", { from })).trimEnd().split("\n");
    this.#run = run;
    if (from) lines[0] = "… the download has the earlier lines";
    if (run.log_bytes) box.replaceChildren(...lines.map(logLine));
    if (isAtEnd) box.scrollTop = box.scrollHeight;
  }
}
