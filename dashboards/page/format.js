// Quantities as people read them. What is not known is shown as a dash.

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
const threeDigits = (value) => Number(value.toPrecision(3));

function scaled(base, units) {
  return orDash((value) => {
    let unit = 0;
    for (; Math.abs(value) >= 999.5 && unit + 1 < units.length; unit++) value /= base;
    return `${threeDigits(value)}${units[unit]}`;
  });
}

export const count = scaled(1000, ["", "k", "M", "B", "T"]);
export const bytes = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const flops = scaled(
  1000,
  ["", "k", "M", "G", "T", "P", "E"].map((u) => ` ${u}FLOP/s`),
);
export const whole = orDash((value) => `${Math.round(value)}`.replace(/\B(?=(\d{3})+$)/g, ","));
export const loss = orDash((value) => value.toFixed(4));
export const percent = orDash((share) => `${threeDigits(100 * share)}%`);
export const milliseconds = orDash((ms) =>
  ms < 999.5 ? `${threeDigits(Math.round(100 * ms) / 100)} ms` : `${threeDigits(ms / 1000)} s`,
);

export const number = orDash((value) => {
  const rounded = Number(value.toPrecision(4));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 0.01 && Math.abs(rounded) < 1e5);
  return isPlain ? `${rounded}` : rounded.toExponential();
});

export const duration = orDash((seconds) => {
  const s = Math.max(Math.round(seconds), 0);
  const [m, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(s / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${m % 60}m`;
  return m ? `${m}m ${s % 60}s` : `${s}s`;
});

export const clock = orDash((seconds) => {
  const ms = Math.round(1000 * seconds);
  const minutes = `${Math.floor(ms / 60_000) % 60}`.padStart(2, "0");
  const rest = (ms % 60_000) / 1000;
  return `${Math.floor(ms / 3_600_000)}:${minutes}:${rest < 10 ? "0" : ""}${rest}`;
});

export const date = orDash((seconds) => {
  const moment = new Date(1000 * seconds);
  const isToday = moment.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  return moment.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit" });
});

export const plural = (amount, noun) => `${whole(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
