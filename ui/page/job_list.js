import { watch } from "./api.js";
import { card, element, fill, note, table } from "./dom.js";
import { UNKNOWN, duration, moment, percent } from "./format.js";
import { commandOf, endOf, goodputBar, isActive, stateBadge, totalOf } from "./record.js";

function goodputCell({ goodput }) {
  if (!goodput || !totalOf(goodput)) return element("td.muted", UNKNOWN);
  const share = element("span", percent(goodput.training / totalOf(goodput)));
  return element("td", element("div.share", share, goodputBar(goodput)));
}

function row(job, now) {
  const link = element("a", { href: `#${new URLSearchParams({ job: job.id })}` }, job.name ?? job.id);
  return element("tr",
    element("td.name", link, job.name && element("code.muted", job.id)),
    element("td", stateBadge(job)),
    element("td.number", job.size.toLocaleString("en")),
    element("td", moment(job.started)),
    element("td.number", duration(endOf(job, now) - job.started)),
    goodputCell(job),
    element("td.rest", { title: commandOf(job) }, element("code", commandOf(job))));
}

export function jobList(main, signal, showProblem) {
  document.title = "Jobs · hvdrun";
  const body = element("div.wide");
  const list = card("jobs", "Jobs", null, body);
  function show({ jobs, problems, now }) {
    showProblem("");
    if (!list.isConnected) main.append(list);
    jobs.sort((a, b) => isActive(b) - isActive(a) || b.started - a.started);
    const headings = ["Job", "State", "Ranks>", "Started", "Time>", "Goodput", "Command"];
    fill(body,
      jobs.length
        ? table(headings, jobs.map((job) => row(job, now)))
        : note("There is no job yet. Start one, as with ", element("code", "hvdrun -np 2 python train.py"), "."),
      problems.map((problem) => note(problem)));
  }
  watch({ path: "jobs", show, showError: showProblem, signal });
}
