// The charts of one run or several, and the controls that they share.

import * as api from "./api.js";
import { canDraw, createChart } from "./chart.js";
import * as curves from "./curves.js";
import { fill, h, themeColour } from "./dom.js";
import * as format from "./format.js";
import { card, emptyState, isActive, isJob, key } from "./widgets.js";

export const COLOURS = 10;
const POINTS = 600;
const ZOOMED_STEPS_MIN = 4;

const plotted = (metric) => (run) => run.thinned.curves[metric];
const hasFlops = (run) => curves.trainedAttempts(run).some((attempt) => attempt.flops_per_token);
const peakOf = (run) => curves.trainedAttempts(run).at(-1)?.peak_flops;

function describeCharts(runs) {
  const hasPeak = runs.some(peakOf);
  const bytes = Math.max(
    1,
    ...runs.flatMap((run) => plotted("memory_bytes")(run).map((p) => p.at(-1))),
  );
  const noisy = { isNoisy: true };
  const all = [
    { title: "Loss", points: plotted("loss"), ...noisy, takesLog: true, isWide: true },
    runs.length > 1 && {
      title: "Validation loss",
      points: plotted("validation_loss"),
      takesLog: true,
      hasDots: true,
    },
    { title: "Gradient norm", points: plotted("grad_norm"), ...noisy, takesLog: true },
    { title: "Learning rate", points: plotted("lr"), fromZero: true },
    {
      title: "Tokens per second",
      points: plotted("tokens_per_s"),
      ...noisy,
      fromZero: true,
      formatValue: format.count,
    },
    runs.some(hasFlops) && {
      title: "Utilisation",
      points: (run) => curves.arithmetic(run, plotted("tokens_per_s")(run), hasPeak),
      ...noisy,
      fromZero: true,
      formatValue: hasPeak ? format.percent : format.flops,
    },
    runs.length === 1 && {
      title: "Step time",
      points: plotted("step_ms"),
      ...noisy,
      fromZero: true,
      formatValue: format.milliseconds,
    },
    {
      title: "Memory of the first rank",
      points: plotted("memory_bytes"),
      fromZero: true,
      formatValue: format.bytes,
      stepSize: 2 ** Math.ceil(Math.log2(bytes / 4)),
    },
  ];
  return all.filter(Boolean).map((chart) => ({ formatValue: format.number, ...chart }));
}

function explainUtilisation(runs) {
  const formula =
    "Utilisation is (6 × active parameters + 12 × layers × heads × head width × sequence) × tokens/s";
  if (!runs.some(peakOf)) return `${formula}, in FLOP/s, as there is no GPU of a known peak.`;
  const peak = runs.length > 1 ? "" : ` of ${format.flops(peakOf(runs[0]))}`;
  return `${formula} ÷ the GPUs' peak${peak}.`;
}

export const nameOf = (run) => (isJob(run) ? `${run.name} (${run.id})` : run.name);

function linesOf(points, line, smoothing) {
  const exact = { ...line, points: curves.envelope(points) };
  if (!smoothing) return [exact];
  return [
    { ...exact, isFaint: true },
    { ...line, points: curves.smoothed(points, smoothing) },
  ];
}

function marksOf(runs) {
  const [run] = runs;
  return runs.length > 1
    ? {}
    : { restarts: curves.restartSteps(run), checkpoints: run.checkpoints };
}

function legendOf(runs) {
  if (runs.length > 1) return runs.map((run, i) => key(`line-${i % COLOURS}`, nameOf(run)));
  const { restarts, checkpoints } = marksOf(runs);
  return [
    key("line-0", "training"),
    plotted("validation_loss")(runs[0]).length > 0 && key("validation", "validation"),
    checkpoints.length > 0 && key("checkpoint", format.plural(checkpoints.length, "checkpoint")),
    restarts.length > 0 && key("restart", format.plural(restarts.length, "restart")),
  ];
}

// Every step of every run. A name that a spreadsheet would take for a formula is kept as text.
async function downloadCsv(runs) {
  const tables = await Promise.all(runs.map((run) => api.getText(run.id, "metrics.csv")));
  if (runs.length === 1) return api.save(`${runs[0].name}.csv`, tables);
  const heading = tables[0].slice(0, tables[0].indexOf("\n") + 1);
  const rows = tables.map((table, i) => {
    const name = nameOf(runs[i])
      .replace(/^[=+@-]/, "'$&")
      .replaceAll('"', '""');
    return table.slice(heading.length).replace(/^(?=.)/gm, () => `"${name}",`);
  });
  return api.save("runs.csv", [`run,${heading}`, ...rows]);
}

export class Board {
  #runs = [];
  #zoom = null;
  #charts = new Map();
  #fetched = new Map(); // by run: what was asked for, and the answer
  #grid = h("div.charts");
  #legend = h("div.legend");
  #formula = h("div.note");
  #nothing = h("div");
  #reset = h("button", { onclick: () => this.#zoomTo(null), disabled: true }, "Reset zoom");
  #smoothing = h("input", {
    type: "range",
    max: 1,
    step: 0.05,
    value: localStorage.getItem("smoothing") ?? 0.4,
  });
  #log = h("input", { type: "checkbox", checked: localStorage.getItem("log") === "true" });
  #tools = h(
    "div.tools",
    { oninput: () => this.#adopt() },
    h("label", "Smoothing", this.#smoothing),
    h("label", this.#log, "Log scale"),
    h("span.hint", "Drag across a chart to zoom, or focus it and press + − ← →"),
    this.#reset,
    h("button", { onclick: () => downloadCsv(this.#runs) }, "Download CSV"),
  );
  #body = h("div.stack", { hidden: true }, this.#tools, this.#grid, this.#formula);
  element = h("div", this.#nothing, this.#body);

  #adopt() {
    localStorage.setItem("smoothing", this.#smoothing.value);
    localStorage.setItem("log", this.#log.checked);
    this.draw();
  }

  #wholeRange() {
    const trained = this.#runs.map((run) => run.thinned).filter((thinned) => thinned.last_step);
    const first = Math.min(...trained.map((thinned) => thinned.first_step));
    return [first - 1, Math.max(...trained.map((thinned) => thinned.last_step))];
  }

  #zoomTo(range) {
    const [first, last] = this.#wholeRange();
    const steps = range && Math.max(Math.round(range[1] - range[0]), ZOOMED_STEPS_MIN);
    const from = range && Math.max(Math.min(Math.round(range[0]), last - steps), first);
    this.#zoom = range && steps < last - first ? [from, from + steps] : null;
    this.#reset.disabled = !this.#zoom;
    this.draw();
    this.show(this.#runs).catch(() => {}); // the next refresh reports it
  }

  // Gives each run its `thinned` curves. Returns whether they are new.
  async #fetchCurves(run) {
    const [from, to] = this.#zoom ?? [];
    const query = { points: POINTS, ...(this.#zoom && { from, to }) };
    const asked = JSON.stringify([query, run.step, run.state, run.attempts, run.checkpoints]);
    // Where ranks cannot reach the coordinator, the file is ahead of the record.
    const isNew = this.#fetched.get(run.id)?.asked !== asked || run.state === "running";
    if (isNew) {
      this.#fetched.set(run.id, { asked, answer: await api.getJson(run.id, "curves", query) });
    }
    run.thinned = this.#fetched.get(run.id).answer;
    return isNew;
  }

  async show(runs) {
    const news = await Promise.all(runs.map((run) => this.#fetchCurves(run)));
    this.#runs = runs;
    if (news.some(Boolean)) this.draw();
  }

  #chartFor({ title, isWide }) {
    if (!this.#charts.has(title)) {
      const chart = createChart(title, (range) => this.#zoomTo(range));
      const section = card(title, isWide && this.#legend, chart.element);
      section.classList.toggle("wide", Boolean(isWide));
      this.#grid.append(section);
      this.#charts.set(title, chart);
    }
    return this.#charts.get(title);
  }

  #linesFor(chart) {
    const runs = this.#runs;
    const smoothing = chart.isNoisy ? Number(this.#smoothing.value) : 0;
    const lines = runs.flatMap((run, i) => {
      const name = runs.length > 1 ? nameOf(run) : chart.title;
      const line = { name, colour: themeColour(`line-${i % COLOURS}`), hasDots: chart.hasDots };
      return linesOf(chart.points(run), line, smoothing);
    });
    if (!chart.isWide || runs.length > 1) return lines;
    const validation = { name: "Validation", colour: themeColour("validation"), hasDots: true };
    return [...lines, ...linesOf(plotted("validation_loss")(runs[0]), validation, 0)];
  }

  draw() {
    const runs = this.#runs;
    const hasSteps = runs.some((run) => run.thinned.last_step);
    const why = runs.some(isActive) ? "Charts appear with the first step." : "None was taken.";
    this.#body.hidden = !hasSteps || !canDraw;
    fill(
      this.#nothing,
      !hasSteps && emptyState("No steps to chart", why),
      hasSteps &&
        !canDraw &&
        emptyState(
          "No charts",
          "BluTrain was built without Chart.js. Build it again with `CHART_JS` naming a copy of `chart.min.js`.",
        ),
    );
    if (this.#body.hidden) return;
    fill(this.#legend, legendOf(runs));
    fill(this.#formula, runs.some(hasFlops) && explainUtilisation(runs));
    const range = this.#zoom ?? this.#wholeRange();
    const charts = describeCharts(runs);
    const plots = charts.map((chart) => this.#chartFor(chart));
    charts.forEach((chart, i) => {
      const view = { ...chart, range, isLog: chart.takesLog && this.#log.checked };
      plots[i].draw(this.#linesFor(chart), marksOf(runs), view);
    });
  }

  destroy() {
    this.#charts.forEach((chart) => chart.destroy());
  }
}
