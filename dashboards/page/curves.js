// From the coordinator's downsampled points to lines. A point is [step, value] for a single step, and
// [step, mean, lowStep, low, highStep, high] for a bucket of them.

// Goes through each bucket's minimum and maximum, where they happened.
export function envelope(points) {
  return points.flatMap(([x, y, lowStep, low, highStep, high]) => {
    if (low === undefined) return [{ x, y }];
    const ends = [
      { x: lowStep, y: low },
      { x: highStep, y: high },
    ];
    return lowStep <= highStep ? ends : ends.reverse();
  });
}

// A moving average over the points on both sides, so that the line does not lag.
export function smoothed(points, strength) {
  const reach = Math.round((strength ** 2 * points.length) / 12);
  return points.map(([x], i) => {
    const width = Math.min(reach, i); // the first steps fall too fast to be averaged
    let [sum, weights] = [0, 0];
    for (let j = i - width; j <= Math.min(i + width, points.length - 1); j++) {
      const weight = width + 1 - Math.abs(j - i);
      sum += weight * points[j][1];
      weights += weight;
    }
    return { x, y: sum / weights };
  });
}

export function attemptsOf(run) {
  return [...(run.history ?? [])].sort((a, b) => a.started_at - b.started_at);
}

// The attempts that reached training.
export function trainedAttempts(run) {
  return attemptsOf(run).filter((attempt) => attempt.first_step != null);
}

export function restartSteps(run) {
  return trainedAttempts(run)
    .slice(1)
    .map((attempt) => attempt.first_step);
}

// The model's FLOP/s, or their share of the peak. Each step has the hardware of its own attempt.
export function modelFlops(run, tokensPerSecond, asShare) {
  const attempts = trainedAttempts(run);
  return tokensPerSecond.flatMap((point) => {
    const attempt = attempts.findLast((candidate) => candidate.first_step < point[0]);
    const factor = attempt?.flops_per_token / (asShare ? attempt?.peak_flops : 1);
    return factor > 0 && Number.isFinite(factor)
      ? [point.map((n, i) => (i % 2 ? n * factor : n))]
      : [];
  });
}

// An attempt that left no exit record counts until its last update.
export function secondsOf(attempt, run) {
  const isCurrent = run.state === "running" && attempt === attemptsOf(run).at(-1);
  const end = attempt.ended_at ?? (isCurrent ? run.now : attempt.updated_at);
  return end - attempt.started_at;
}

export function goodput(run) {
  const seconds = attemptsOf(run).reduce((sum, attempt) => sum + (secondsOf(attempt, run) || 0), 0);
  return seconds > 0 ? Math.min(run.series?.seconds_in_steps / seconds, 1) : NaN;
}
