// Holds what the parts of a job's page share, and has them draw whenever that changes.

import { watch } from "./api.js";
import { charts } from "./charts.js";
import { element } from "./dom.js";
import { logs } from "./logs.js";
import { ranks } from "./ranks.js";
import { endOf, isActive } from "./record.js";
import { summary } from "./summary.js";
import { timeline } from "./timeline.js";

export function jobPage(main, id, signal, showProblem) {
  const view = {
    path: `jobs/${encodeURIComponent(id)}`,
    signal,
    job: null,
    now: 0,
    notice: null, // Why a running job has only its record.
    series: null,
    seriesError: null,
    zoom: null, // [from, to]
    rank: null, // The chosen one.
    isChanging: () => !view.job || isActive(view.job) || view.job.state === "lost",
    range: () => view.zoom ?? [view.job.started, Math.max(endOf(view.job, view.now), view.job.started + 1)],
    choose(change) {
      Object.assign(view, change);
      draw();
      askForSeries();
    },
    showLogs: (filter) => output.show(filter),
  };
  let parts, output, askForSeries;
  const draw = () => parts.forEach((part) => part.draw());

  function open() {
    output = logs(view);
    parts = [summary(view), timeline(view), charts(view), ranks(view)];
    main.append(element("div.job", parts.map((part) => part.node), output.node));
    const update = (change) => (Object.assign(view, change), draw());
    askForSeries = watch({
      path: `${view.path}/series`,
      parameters: () => ({ from: view.zoom?.[0], to: view.zoom?.[1], rank: view.rank }),
      show: ({ series }) => update({ series, seriesError: null }),
      showError: (seriesError) => update({ seriesError }),
      isChanging: view.isChanging,
      signal,
    });
    addEventListener("resize", draw, { signal });
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw, { signal });
  }

  function show(answer) {
    showProblem("");
    Object.assign(view, answer);
    document.title = `${view.job.name ?? view.job.id} · ${view.job.state} · hvdrun`;
    if (!parts) open();
    draw();
  }
  watch({ path: view.path, show, showError: showProblem, isChanging: view.isChanging, signal });
}
