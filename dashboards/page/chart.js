// One chart: Chart.js, with marks, a cursor, and zooming by drag or keyboard.

import { AXES } from "./axes.js";
import { h, themeColour } from "./dom.js";
import * as format from "./format.js";

const { Chart } = globalThis;
const DRAG_PIXELS_MIN = 6;
const TOOLTIP_REACH_PIXELS = 24;
const TICKS_MAX = 6;

export const canDraw = Boolean(Chart);

if (canDraw) {
  // Lines have their points at different steps, so each offers its nearest.
  Chart.Interaction.modes.eachLine = (chart, event) =>
    chart.data.datasets.flatMap((dataset, datasetIndex) => {
      const elements = dataset.isFaint ? [] : chart.getDatasetMeta(datasetIndex).data;
      const distances = elements.map((element) => Math.abs(element.x - event.x));
      const index = distances.indexOf(Math.min(...distances));
      const isNear = distances[index] <= TOOLTIP_REACH_PIXELS;
      return isNear ? [{ element: elements[index], datasetIndex, index }] : [];
    });
}

function drawUpright(chart, x, colour, dashes) {
  const { ctx, chartArea } = chart;
  ctx.strokeStyle = colour;
  ctx.setLineDash(dashes);
  ctx.beginPath();
  ctx.moveTo(x, chartArea.top);
  ctx.lineTo(x, chartArea.bottom);
  ctx.stroke();
}

function drawOverlay(chart) {
  const { ctx, chartArea, scales, marks, drag } = chart;
  const pixels = (places) =>
    places
      .filter((x) => x >= scales.x.min && x <= scales.x.max)
      .map((x) => Math.round(scales.x.getPixelForValue(x)));
  ctx.save();
  ctx.lineWidth = 2;
  for (const x of pixels(marks?.restarts ?? [])) {
    drawUpright(chart, x, themeColour("restart"), [4, 4]);
  }
  ctx.fillStyle = themeColour("checkpoint");
  for (const x of pixels(marks?.checkpoints ?? [])) {
    ctx.fill(new Path2D(`M${x - 4} ${chartArea.bottom + 7}h8l-4 -7z`));
  }
  ctx.lineWidth = 1;
  const [hovered] = chart.getActiveElements();
  if (hovered && !drag) drawUpright(chart, hovered.element.x, themeColour("muted"), []);
  if (drag) {
    ctx.fillStyle = `${themeColour("line-0")}26`;
    ctx.fillRect(drag.from, chartArea.top, drag.to - drag.from, chartArea.height);
  }
  ctx.restore();
}

// An axis that hugs its data gets labels from Chart.js that start at its ragged end, and on a log
// scale only powers of ten, between two of which a loss may lie.
function chooseTicks(scale) {
  const { min, max } = scale;
  if (scale.options.beginAtZero) return;
  const values = [];
  if (scale.type === "logarithmic" && max > 4 * min) {
    const decades = Math.log10(max / min);
    const digits = decades > 3 ? [1] : decades > 1.7 ? [1, 3] : [1, 2, 5];
    for (let power = Math.floor(Math.log10(min)); 10 ** power <= max; ) {
      values.push(...digits.map((digit) => digit * 10 ** power));
      power += Math.ceil(decades / TICKS_MAX);
    }
  } else {
    const least = (max - min) / TICKS_MAX;
    const unit = 10 ** Math.floor(Math.log10(least));
    const step = unit * [1, 2, 5, 10].find((digit) => digit * unit >= least);
    for (let i = 0; i <= TICKS_MAX; i++) values.push((Math.ceil(min / step) + i) * step);
  }
  scale.ticks = values.filter((value) => value >= min && value <= max).map((value) => ({ value }));
}

// Ticks of time fall on whole minutes, hours or days, where the range is that long.
function roundInterval(seconds) {
  const intervals = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];
  if (seconds < 60) return undefined;
  const least = seconds / TICKS_MAX;
  return intervals.find((interval) => interval >= least) ?? 86_400 * Math.ceil(least / 86_400);
}

function datasetOf(line) {
  const isSparse = line.points.length < (line.hasDots ? 60 : 2);
  return {
    label: line.name,
    data: line.points,
    isFaint: line.isFaint,
    order: line.isFaint ? 2 : line.hasDots ? 0 : 1,
    borderColor: line.colour + (line.isFaint ? "4d" : ""),
    backgroundColor: line.colour,
    borderWidth: line.isFaint || (line.hasDots && isSparse) ? 1 : 1.8,
    clip: 4,
    borderJoinStyle: "bevel", // a round one costs more, and a mitre overshoots a spike
    pointRadius: isSparse && !line.isFaint ? 2.5 : 0,
    pointHoverRadius: 4,
  };
}

function optionsOf({ axis, range, formatValue, isLog, fromZero, stepSize }) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11 };
  const ticks = { color: themeColour("muted"), font, maxRotation: 0, padding: 6 };
  const grid = { color: themeColour("grid"), drawBorder: false, drawTicks: false };
  const [min, max] = range;
  const formatX = max - min > max / 10 ? axis.formatTick : axis.formatExact;
  const besideStep = (x) => (axis === AXES.step ? "" : ` · ${axis.title} ${axis.formatExact(x)}`);
  const callbacks = {
    title: ([item]) => `Step ${format.whole(item?.raw.step)}${besideStep(item?.raw.x)}`,
    label: (item) => ` ${item.dataset.label}: ${formatValue(item.raw.y)}`,
  };
  return {
    animation: false,
    parsing: false,
    spanGaps: true,
    maintainAspectRatio: false,
    layout: { padding: { right: 5 } },
    interaction: { mode: "eachLine" },
    plugins: { legend: { display: false }, tooltip: { callbacks, bodyFont: font, boxWidth: 8 } },
    scales: {
      x: {
        type: "linear",
        min,
        max,
        grid: { ...grid, drawOnChartArea: false },
        ticks: {
          ...ticks,
          padding: 10,
          maxTicksLimit: 8,
          precision: axis === AXES.time ? undefined : 0,
          stepSize: axis === AXES.time ? roundInterval(max - min) : undefined,
          includeBounds: false,
          callback: formatX,
        },
      },
      y: {
        type: isLog ? "logarithmic" : "linear",
        bounds: fromZero ? "ticks" : "data",
        grace: isLog || fromZero ? 0 : "6%",
        beginAtZero: fromZero,
        grid,
        afterBuildTicks: chooseTicks,
        ticks: {
          ...ticks,
          maxTicksLimit: TICKS_MAX,
          includeBounds: false,
          stepSize,
          callback: formatValue,
        },
      },
    },
  };
}

function zoomByDrag(chart, onZoom) {
  const { canvas } = chart;
  const xOf = (event) =>
    Math.min(Math.max(event.offsetX, chart.chartArea.left), chart.chartArea.right);
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    chart.drag = { from: xOf(event), to: xOf(event) };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!chart.drag) return;
    chart.drag.to = xOf(event);
    chart.draw();
  });
  canvas.addEventListener("pointercancel", () => (chart.drag = null));
  canvas.addEventListener("pointerup", () => {
    const ends = Object.values(chart.drag ?? {}).sort((a, b) => a - b);
    chart.drag = null;
    if (ends[1] - ends[0] >= DRAG_PIXELS_MIN) {
      onZoom(ends.map((x) => chart.scales.x.getValueForPixel(x)));
    }
  });
  canvas.addEventListener("dblclick", () => onZoom(null));
}

function zoomByKeys(chart, onZoom) {
  chart.canvas.addEventListener("keydown", (event) => {
    const { min, max } = chart.scales.x;
    const quarter = (max - min) / 4;
    const ranges = {
      "+": [min + quarter, max - quarter],
      "=": [min + quarter, max - quarter],
      "-": [min - 2 * quarter, max + 2 * quarter],
      ArrowLeft: [min - quarter, max - quarter],
      ArrowRight: [min + quarter, max + quarter],
      Escape: null,
    };
    if (!(event.key in ranges) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    onZoom(ranges[event.key]);
  });
}

// `onZoom` gets [from, to] on the x axis, or null for the whole run.
export function createChart(title, onZoom) {
  const canvas = h("canvas", { tabindex: 0, role: "img", "aria-label": title });
  const element = h("div.plot", canvas);
  let chart;
  return {
    element,
    draw(lines, marks, view) {
      const data = { datasets: lines.map(datasetOf) };
      const options = optionsOf(view);
      if (chart) {
        Object.assign(chart, { data, options, marks }).update();
        return;
      }
      const overlay = {
        id: "overlay",
        beforeInit: (created) => void (created.marks = marks),
        afterDatasetsDraw: drawOverlay,
      };
      chart = new Chart(canvas, { type: "line", data, options, plugins: [overlay] });
      zoomByDrag(chart, onZoom);
      zoomByKeys(chart, onZoom);
    },
    destroy: () => chart?.destroy(),
  };
}
