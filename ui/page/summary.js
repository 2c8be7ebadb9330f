// The top of a job's page: what it is, what is wrong with it now, and where its time has gone.

import { card, element, fill, note, swatch } from "./dom.js";
import { capital, counted, duration, moment, percent } from "./format.js";
import { PHASES, commandOf, endOf, goodputBar, stateBadge, totalOf } from "./record.js";

const PHASE_NAMES = { training: "Training, kept", lost: "Lost work" };

function facts({ job, now }) {
  const hosts = new Set(job.ranks.map((rank) => rank.host)).size;
  const steps = job.ranks.reduce((most, rank) => Math.max(most, rank.steps ?? 0), 0);
  return Object.entries({
    Started: moment(job.started),
    [job.ended ? "Ran for" : "Time"]: duration(endOf(job, now) - job.started),
    Size: hosts ? `${counted(job.size, "rank")} on ${counted(hosts, "host")}` : "not placed",
    Attempt: job.attempt > 1 && String(job.attempt),
    [job.attempt > 1 ? "Steps this attempt" : "Steps"]: steps > 0 && steps.toLocaleString("en"),
    Launcher: job.host,
  }).map(([name, value]) => value && element("div", element("dt", name), element("dd", value)));
}

function banners({ job, notice }) {
  const banner = (tone, title, ...rest) => element(`div.banner.${tone}`, element("b", title), " ", rest);
  const stragglers = (job.incidents ?? []).filter((each) => each.ongoing && each.kind === "straggler");
  const waiting = job.state === "waiting" && job.events.findLast((event) => event.kind === "waiting");
  return [
    notice && banner("starting", "Only the record is shown:", `${notice}.`),
    waiting && banner("starting", "Waiting:", waiting.text),
    job.report && banner(job.state === "stopped" ? "starting" : "failure", "Cause:", job.report),
    job.stall && banner("stalled", "Stalled now", element("pre", job.stall.trim())),
    stragglers.slice(0, 3).map(({ cause }) => banner("straggler", "Straggler:", cause)),
    (job.link_faults ?? []).slice(0, 3).map(({ hosts, reconnections, corrupt_records: corrupt }) =>
      banner("starting", "Link faults:", `${counted(reconnections, "reconnection")} and `,
        `${counted(corrupt, "corrupt record")} between ${hosts.join(" and ")}`)),
  ];
}

function goodputOf({ goodput }) {
  if (!goodput) return note("Unknown: this job's record does not say how its time divides.");
  const total = totalOf(goodput);
  if (!total) return note("The job has not started.");
  const entry = (phase) => element("div",
    element("dt", swatch(phase), PHASE_NAMES[phase] ?? capital(phase)),
    element("dd", duration(goodput[phase]), element("span.muted", percent(goodput[phase] / total))));
  return element("div.goodput",
    element("div.figure", element("b", percent(goodput.training / total)), "of its time is kept training"),
    element("div.split", goodputBar(goodput), element("dl", PHASES.map(entry))));
}

export function summary(view) {
  const [name, list, problems] = [element("div.identity"), element("dl"), element("div.banners")];
  const [time, remark] = [element("div"), element("span.muted")];
  const node = [element("div.title", name, list), problems, card("goodput", "Goodput", remark, time)];
  function draw() {
    const { job } = view;
    fill(name,
      element("h1", element("span", job.name ?? job.id), stateBadge(job), job.name && element("code.muted", job.id)),
      element("code.command", { title: `In ${job.workdir}` }, commandOf(job)));
    fill(list, facts(view));
    fill(problems, banners(view));
    fill(time, goodputOf(job));
    fill(remark,
      job.goodput?.waiting >= 1 && `It first waited ${duration(job.goodput.waiting)}, which is not counted. `,
      job.goodput && "Lost work, and when training begins, are estimates.");
  }
  return { node, draw };
}
