// What the list of jobs and a job's page both read from a record.

import { element } from "./dom.js";

export const PHASES = ["training", "starting", "lost", "recovering", "stalled"];
const TONES = {
  running: "running", succeeded: "training", failed: "failure", lost: "failure", stopping: "recovering",
};

export const isActive = (job) => job.ended == null && job.state !== "lost";
export const endOf = (job, now) => job.ended ?? (isActive(job) ? now : job.updated);
export const totalOf = (goodput) => PHASES.reduce((sum, phase) => sum + goodput[phase], 0);

export function commandOf(job) {
  const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return (job.typed?.command?.length ? job.typed.command : job.command).map(quote).join(" ");
}

export function stateBadge(job) {
  const status = job.state === "failed" && job.status != null ? ` (${job.status})` : "";
  return element(`span.badge.${TONES[job.state] ?? "starting"}`, job.state + status);
}

export function goodputBar(goodput) {
  const part = (phase) => element(`i.${phase}`, { title: phase, style: { flexGrow: goodput[phase] * 1000 } });
  return element("div.bar", PHASES.filter((phase) => goodput[phase] > 0).map(part));
}
