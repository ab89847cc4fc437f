// The charts of one run or several, and the controls that they share.

import * as api from "./api.js";
import { AXES, stepOfX, xOfStep } from "./axes.js";
import { canDraw, createChart } from "./chart.js";
import * as curves from "./curves.js";
import { fill, h, themeColour } from "./dom.js";
import * as format from "./format.js";
import { groupOf, MetricChooser, titleOfGroup } from "./named.js";
import { card, emptyState, isActive, isJob, key } from "./widgets.js";

export const COLOURS = 10;
const POINTS = 600;
const ZOOMED_STEPS_MIN = 4;

const plotted = (metric) => (run) => run.series.curves[metric];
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
      title: hasPeak ? "MFU" : "Model FLOP/s",
      points: (run) => curves.modelFlops(run, plotted("tokens_per_s")(run), hasPeak),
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
      title: "Memory of rank 0",
      points: plotted("memory_bytes"),
      fromZero: true,
      formatValue: format.bytes,
      stepSize: 2 ** Math.ceil(Math.log2(bytes / 4)),
    },
  ];
  return all.filter(Boolean).map((chart) => ({ formatValue: format.number, ...chart }));
}

// A metric of validation has few points, which are shown as they are.
function describeNamed(name, runs) {
  const points = (run) => (Object.hasOwn(run.named ?? {}, name) ? run.named[name] : []);
  const isSparse = name.startsWith("validation");
  const isPositive = (point) => (point[3] ?? point[1]) > 0;
  return {
    title: name,
    points,
    isNoisy: !isSparse,
    hasDots: isSparse,
    takesLog: runs.every((run) => points(run).every(isPositive)),
    formatValue: format.number,
  };
}

function explainMfu(runs) {
  const formula =
    "Model FLOP/s are (6 × active parameters + 12 × layers × heads × head_dim × sequence) × tokens/s";
  if (!runs.some(peakOf)) return `${formula}. MFU needs a GPU whose peak is known.`;
  const peak = runs.length > 1 ? "" : ` of ${format.flops(peakOf(runs[0]))}`;
  return `${formula}, and MFU is their share of the GPUs' peak${peak}.`;
}

export const nameOf = (run) => (isJob(run) ? `${run.name} (${run.id})` : run.name);

function linesOf(points, line, smoothing, toX) {
  const place = (steps) => steps.map(({ x, y }) => ({ x: toX(x), y, step: x }));
  const exact = { ...line, points: place(curves.envelope(points)) };
  if (!smoothing) return [exact];
  return [
    { ...exact, isFaint: true },
    { ...line, points: place(curves.smoothed(points, smoothing)) },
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
  #zoom = null; // [from, to] on the x axis
  #charts = new Map(); // by title
  #namedCharts = new Map(); // by the metric's name
  #fetched = new Map(); // by run and kind: what was asked for, and the answer
  #latestFetch = 0;
  #chooser = new MetricChooser(() => this.#refetch());
  #names = [];
  #grid = h("div.charts");
  #namedGrid = h("div.charts");
  #legend = h("div.legend");
  #formula = h("div.note");
  #nothing = h("div");
  #reset = h("button", { onclick: () => this.#zoomTo(null), disabled: true }, "Reset zoom");
  #axisChoice = h(
    "select",
    { "aria-label": "X axis", oninput: () => this.#zoomTo(null) },
    Object.entries(AXES).map(([value, { title }]) =>
      h("option", { value, selected: value === localStorage.getItem("axis") }, title),
    ),
  );
  #smoothing = h("input", {
    type: "range",
    max: 1,
    step: 0.05,
    value: localStorage.getItem("smoothing") ?? 0.4,
  });
  #log = h("input", { type: "checkbox", checked: localStorage.getItem("log") === "true" });
  #tools = h(
    "div.tools",
    { oninput: () => this.#saveSettings() },
    h("label", "X axis", this.#axisChoice),
    h("label", "Smoothing", this.#smoothing),
    h("label", this.#log, "Log scale"),
    h("span.hint", "Drag across a chart to zoom, or focus it and press + − ← →"),
    this.#reset,
    h("button", { onclick: () => downloadCsv(this.#runs) }, "Download CSV"),
  );
  #body = h(
    "div.stack",
    { hidden: true },
    this.#tools,
    this.#grid,
    this.#formula,
    this.#chooser.element,
    this.#namedGrid,
  );
  element = h("div", this.#nothing, this.#body);

  get #axis() {
    return AXES[this.#axisChoice.value];
  }

  #saveSettings() {
    localStorage.setItem("axis", this.#axisChoice.value);
    localStorage.setItem("smoothing", this.#smoothing.value);
    localStorage.setItem("log", this.#log.checked);
    this.draw();
  }

  #wholeRange(column = this.#axis.column) {
    const ends = this.#runs
      .flatMap(({ series }) => [series.positions[0], series.positions.at(-1)])
      .filter(Boolean)
      .map((position) => position[column]);
    return [Math.min(...ends), Math.max(...ends)];
  }

  #zoomTo(range) {
    const [first, last] = this.#wholeRange();
    const [firstStep, lastStep] = this.#wholeRange(AXES.step.column);
    const narrowest = (ZOOMED_STEPS_MIN * (last - first)) / (lastStep - firstStep);
    const round = this.#axis === AXES.time ? (x) => x : Math.round;
    const width = range && round(Math.max(range[1] - range[0], narrowest));
    const from = range && Math.max(Math.min(round(range[0]), last - width), first);
    this.#zoom = range && width < last - first ? [from, from + width] : null;
    this.#reset.disabled = !this.#zoom;
    this.draw();
    this.#refetch();
  }

  #refetch() {
    this.show(this.#runs).catch(() => {}); // the next refresh reports it
  }

  // The same range on the x axis may be other steps in each run.
  #zoomedSteps(run) {
    const shown = this.#runs.find(({ id }) => id === run.id);
    if (!this.#zoom || !shown) return [];
    const [from, to] = this.#zoom.map((x) => Math.max(stepOfX(this.#axis, shown, x), 0));
    return Object.entries({ from: Math.floor(from), to: Math.ceil(to) });
  }

  // With no names, the curves of the fixed fields.
  async #fetchCurves(run, names = []) {
    const metrics = names.map((name) => ["metric", name]);
    const query = [["points", POINTS], ...this.#zoomedSteps(run), ...metrics];
    const asked = JSON.stringify([query, run.step, run.state, run.attempts, run.checkpoints]);
    const slot = `${run.id} ${names.length > 0}`;
    // Where ranks cannot reach the coordinator, the file is ahead of the record.
    if (this.#fetched.get(slot)?.asked === asked && run.state !== "running") {
      return this.#fetched.get(slot).answer;
    }
    const answer = await api.getJson(run.id, "curves", query);
    this.#fetched.set(slot, { asked, answer });
    return answer;
  }

  // Gives each run its `series`, and the `named` curves of the metrics that are chosen. An answer
  // that a later request has overtaken is not drawn.
  async show(runs) {
    const turn = ++this.#latestFetch;
    const series = await Promise.all(runs.map((run) => this.#fetchCurves(run)));
    const before = this.#runs.map((run) => ({ series: run.series, named: run.named }));
    runs.forEach((run, i) => (run.series ??= series[i]));
    if (turn !== this.#latestFetch) return;
    runs.forEach((run, i) => Object.assign(run, before[i], { series: series[i] }));
    this.#runs = runs;
    if (runs.some((run, i) => run.series !== before[i]?.series)) this.draw();

    const names = this.#chooser.choose(runs);
    const named = await Promise.all(runs.map((run) => names.length && this.#fetchCurves(run, names)));
    if (turn !== this.#latestFetch) return;
    const isNew = runs.some((run, i) => run.named !== named[i]?.curves);
    runs.forEach((run, i) => (run.named = named[i]?.curves));
    this.#names = names;
    if (isNew && !this.#body.hidden) this.#drawNamed();
  }

  #createCard({ title, isWide }) {
    const chart = createChart(title, (range) => this.#zoomTo(range));
    const section = card(title, isWide && this.#legend, chart.element);
    section.classList.toggle("wide", Boolean(isWide));
    return { ...chart, section };
  }

  #linesFor(chart) {
    const runs = this.#runs;
    const smoothing = chart.isNoisy ? Number(this.#smoothing.value) : 0;
    const toX = (run) => (step) => xOfStep(this.#axis, run, step);
    const lines = runs.flatMap((run, i) => {
      const name = runs.length > 1 ? nameOf(run) : chart.title;
      const line = { name, colour: themeColour(`line-${i % COLOURS}`), hasDots: chart.hasDots };
      return linesOf(chart.points(run), line, smoothing, toX(run));
    });
    if (!chart.isWide || runs.length > 1) return lines;
    const validation = { name: "Validation", colour: themeColour("validation"), hasDots: true };
    return [...lines, ...linesOf(plotted("validation_loss")(runs[0]), validation, 0, toX(runs[0]))];
  }

  #drawChart(plot, chart) {
    const axis = this.#axis;
    const marks = Object.entries(marksOf(this.#runs)).map(([kind, steps]) => [
      kind,
      steps.map((step) => xOfStep(axis, this.#runs[0], step)),
    ]);
    const range = this.#zoom ?? this.#wholeRange();
    const isLog = chart.takesLog && this.#log.checked;
    plot.draw(this.#linesFor(chart), Object.fromEntries(marks), { ...chart, axis, range, isLog });
  }

  #drawNamed() {
    const [names, plots] = [this.#names, this.#namedCharts];
    const charts = names.map((name) => describeNamed(name, this.#runs));
    if (names.length !== plots.size || !names.every((name) => plots.has(name))) {
      plots.forEach((plot) => plot.destroy());
      plots.clear();
      charts.forEach((chart) => plots.set(chart.title, this.#createCard(chart)));
      const cells = names.flatMap((name, i) => {
        const startsGroup = i === 0 || groupOf(names[i - 1]) !== groupOf(name);
        const heading = startsGroup ? [h("h3.wide", titleOfGroup(groupOf(name)))] : [];
        return [...heading, plots.get(name).section];
      });
      this.#namedGrid.replaceChildren(...cells);
    }
    charts.forEach((chart) => this.#drawChart(plots.get(chart.title), chart));
  }

  draw() {
    const runs = this.#runs;
    const hasSteps = runs.some((run) => run.series.last_step);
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
    fill(this.#formula, runs.some(hasFlops) && explainMfu(runs));
    const charts = describeCharts(runs);
    // All cards are in place before any is drawn, so that the layout is made once.
    for (const chart of charts.filter(({ title }) => !this.#charts.has(title))) {
      this.#charts.set(chart.title, this.#createCard(chart));
      this.#grid.append(this.#charts.get(chart.title).section);
    }
    charts.forEach((chart) => this.#drawChart(this.#charts.get(chart.title), chart));
    this.#drawNamed();
  }

  destroy() {
    this.#latestFetch++;
    [...this.#charts.values(), ...this.#namedCharts.values()].forEach((chart) => chart.destroy());
  }
}
