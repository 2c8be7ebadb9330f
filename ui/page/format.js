// How the page writes numbers and times. Times are seconds since 1970.

export const UNKNOWN = "unknown";

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const number = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 6 });
export const percent = (fraction) => `${Number((fraction * 100).toFixed(fraction < 0.1 ? 1 : 0))}%`;

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, count)) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(0, seconds).toFixed(1))}s`;
  const whole = Math.round(seconds);
  const part = (unit, limit = Infinity) => Math.floor(whole / unit) % limit;
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${part(60)}m ${part(1, 60)}s`;
  return whole < 86400 ? `${part(3600)}h ${part(60, 60)}m` : `${part(86400)}d ${part(3600, 24)}h`;
}

const dateOf = (time) => new Date(time * 1000);
export const day = (time) => dateOf(time).toLocaleDateString("en", { month: "short", day: "numeric" });
export const clock = (time) => dateOf(time).toLocaleTimeString("en-GB");
export const moment = (time) => `${day(time)}, ${clock(time)}`;

const TICK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];

// Returns at most `count` round local times, as dygraphs wants the ticks of an axis.
export function timeTicks(from, to, count) {
  const least = (to - from) / Math.max(1, count);
  const step = TICK_STEPS.find((each) => each >= least) ?? Math.ceil(least / 86400) * 86400;
  const offset = dateOf(from).getTimezoneOffset() * 60;
  const ticks = [];
  for (let v = Math.ceil((from - offset) / step) * step + offset; v <= to; v += step) {
    const showsDay = step >= 86400 || (step >= 60 && clock(v) === "00:00:00");
    ticks.push({ v, label: showsDay ? day(v) : clock(v).slice(0, step < 60 ? 8 : 5) });
  }
  return ticks;
}

export const MEASURES = {
  step_rate: { name: "Step rate", format: (value) => `${number(value)}/s` },
  waiting: { name: "Waiting", format: percent },
  cpu: { name: "CPU cores", format: (value) => number(Number(value.toFixed(4))) },
  memory: { name: "Memory", format: bytes },
  gpu: { name: "GPU use", format: percent },
  gpu_memory: { name: "GPU memory", format: bytes },
};
