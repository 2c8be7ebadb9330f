// What has happened to a job, when, and what it cost: on a time line, and as a table.

import { card, element, fill, swatch, table } from "./dom.js";
import { UNKNOWN, capital, counted, duration, moment, timeTicks } from "./format.js";

const LANES = { failure: "Failures", resize: "Resets", stall: "Stalls", straggler: "Stragglers" };
export const INCIDENT_TONES = { failure: "failure", resize: "running", stall: "stalled", straggler: "straggler" };
// A record without incidents still has these events, but not their cost.
const KINDS_OF_EVENTS = { restarted: "failure", failed: "failure", resized: "resize", stalled: "stall" };
const LOG_LEAD_SECONDS = 10;

function repeatsIncident({ kind, text }, incidents) {
  if (kind === "stalled" || kind === "straggler") return incidents.some((each) => kind.startsWith(each.kind));
  return (kind === "stopping" || kind === "restarted") && incidents.some((each) => text.includes(each.cause));
}

// Returns incidents and events in one form, oldest first. Only those with a `lane` are marked.
export function entriesOf(job) {
  const isKnown = job.goodput != null;
  const incidents = (job.incidents ?? []).map((each) => ({ ...each, text: each.cause, lane: each.kind, isIncident: true }));
  const events = job.events
    .filter((event) => !repeatsIncident(event, incidents))
    .map((event) => ({
      ...event,
      lane: !isKnown || event.kind === "resized" ? KINDS_OF_EVENTS[event.kind] : null,
      isIncident: !isKnown && event.kind in KINDS_OF_EVENTS,
    }));
  return [...incidents, ...events].sort((a, b) => a.time - b.time);
}

function lanes(view, entries, width) {
  const [from, to] = view.range();
  const at = (time) => `${(100 * (Math.min(to, Math.max(from, time)) - from)) / (to - from)}%`;
  const span = (name, start, end, properties) => end >= from && start <= to &&
    element(name, properties, { style: { left: at(start), width: `calc(${at(end)} - ${at(start)})` } });
  const mark = (entry) => {
    const title = `${moment(entry.time)}: ${entry.text}`;
    const properties = { title, ariaLabel: title, onclick: () => zoomTo(view, entry) };
    return [
      entry.lost > 0 && span("i.mark.lost", entry.time - entry.lost, entry.time, { title: "Lost work" }),
      span(`button.mark.${INCIDENT_TONES[entry.lane]}`, entry.time, entry.time + (entry.duration ?? 0), properties),
    ];
  };
  const ticks = timeTicks(from, to, width / 110);
  const rules = () => ticks.map(({ v }) => element("i.rule", { style: { left: at(v) } }));
  const lane = ([kind, name]) => {
    const own = entries.filter((entry) => entry.lane === kind);
    const cost = own.reduce((sum, entry) => sum + (entry.cost ?? 0), 0);
    // A reset is always an event, and an incident too unless a failure has its cost.
    const incidents = own.filter((entry) => entry.cost != null).length;
    const total = `${Math.max(incidents, own.length - incidents) || "none"}${incidents ? ` · cost ${duration(cost)}` : ""}`;
    const isUnknown = kind === "straggler" && !view.job.goodput;
    return [element("span", name), element("div.lane", rules(), own.map(mark)), element("span.muted", isUnknown ? UNKNOWN : total)];
  };
  const labels = ticks.map(({ v, label }) => element("span", { style: { left: at(v) } }, label));
  return [Object.entries(LANES).map(lane), element("span"), element("div.axis", labels)];
}

function zoomTo(view, { time, lost, duration: length }) {
  const margin = Math.max(20, ((lost ?? 0) + (length ?? 0)) / 2);
  view.choose({ zoom: [time - (lost ?? 0) - margin, time + (length ?? 0) + margin] });
}

function costCell({ isIncident, cost }) {
  if (cost == null) return element("td.number.muted", isIncident && UNKNOWN);
  return element("td.number", element("b", duration(cost)));
}

export function timeline(view) {
  const [chart, list, controls] = [element("div.lanes"), element("div.scroll"), element("span.muted")];
  const opened = new Set();

  function row(entry) {
    const key = `${entry.time} ${entry.kind}`;
    const [first, ...more] = entry.text.trim().split("\n");
    const report = entry.report?.trim() || (more.length > 0 && entry.text.trim());
    const ontoggle = ({ target }) => (target.open ? opened.add(key) : opened.delete(key));
    const onclick = () => view.showLogs({ since: entry.time - LOG_LEAD_SECONDS });
    const lasted = entry.duration != null && duration(entry.duration) + (entry.ongoing ? " so far" : "");
    return element(entry.isIncident ? "tr.incident" : "tr.event",
      element("td", moment(entry.time)),
      element("td", swatch(entry.isIncident ? INCIDENT_TONES[entry.lane] ?? "starting" : "none"), capital(entry.kind)),
      element("td.text", report
        ? element("details", { open: opened.has(key), ontoggle }, element("summary", first), element("pre", report))
        : first),
      element("td.number", lasted),
      element("td.number", entry.lost > 0 && duration(entry.lost)),
      costCell(entry),
      element("td", element("button.link", { onclick }, "Logs")));
  }

  function draw() {
    const entries = entriesOf(view.job);
    const incidents = entries.filter((entry) => entry.isIncident).length;
    const hint = incidents ? `${counted(incidents, "incident")}. Click a mark to zoom in on it.` : "No incidents.";
    fill(controls, view.zoom ? element("button.link", { onclick: () => view.choose({ zoom: null }) }, "Show the whole job") : hint);
    fill(chart, lanes(view, entries, chart.clientWidth - 200));
    fill(list, table(["When", "What", "Cause", "Lasted>", "Lost work>", "Estimated cost>", ""], entries.reverse().map(row)));
  }
  return { node: card("timeline", "Time line", controls, chart, list), draw };
}
