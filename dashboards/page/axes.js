// The x axes that charts can have. The coordinator gives curves by step, and with them `positions`:
// a list of [step, tokens, seconds], between which a step's tokens and time are interpolated.
import * as format from "./format.js";

const shortTime = (seconds) =>
  seconds < 59.5 ? `${Number(seconds.toPrecision(3))}s` : format.duration(seconds);

// `formatTick` serves a wide range, and `formatExact` a narrow one and the tooltip.
export const AXES = {
  step: { title: "Step", column: 0, formatTick: format.count, formatExact: format.whole },
  tokens: { title: "Tokens", column: 1, formatTick: format.count, formatExact: format.whole },
  time: { title: "Time", column: 2, formatTick: shortTime, formatExact: format.clock },
};

function interpolate(positions, from, to, value) {
  if (from === to || positions.length < 2) return value;
  let [low, high] = [0, positions.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (positions[middle][from] <= value) low = middle;
    else high = middle;
  }
  const [a, b] = [positions[low], positions[high]];
  const span = b[from] - a[from];
  return span > 0 ? a[to] + ((value - a[from]) * (b[to] - a[to])) / span : a[to];
}

export const xOfStep = (axis, run, step) => interpolate(run.series.positions, 0, axis.column, step);
export const stepOfX = (axis, run, x) => interpolate(run.series.positions, axis.column, 0, x);
