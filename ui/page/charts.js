// Each measure over time: the ranks' median, in a band from their least to their greatest.

import { card, element, fill, note } from "./dom.js";
import { MEASURES, clock, moment, timeTicks } from "./format.js";
import { INCIDENT_TONES, entriesOf } from "./timeline.js";

// Its legend writes inline styles, which the page's policy forbids.
Dygraph.PLUGINS = Dygraph.PLUGINS.filter((plugin) => plugin !== Dygraph.Plugins.Legend);

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// A row is a time, the band and the chosen rank. Time that no interval covers becomes a gap.
function rowsOf(intervals, key) {
  return intervals.flatMap(({ from, to, [key]: spread }, i) => {
    const gap = i > 0 && from - intervals[i - 1].to > to - from ? [[from, null, null]] : [];
    const band = spread ? [spread.min, spread.median, spread.max] : null;
    return [...gap, [(from + to) / 2, band, spread?.chosen == null ? null : Array(3).fill(spread.chosen)]];
  });
}

function shadeIncidents(view, context, area, graph) {
  context.save();
  context.globalAlpha = 0.16;
  for (const { lane, time, duration } of entriesOf(view.job).filter((entry) => entry.isIncident)) {
    const left = Math.max(area.x, graph.toDomXCoord(time));
    const right = graph.toDomXCoord(time + (duration ?? 0));
    context.fillStyle = colour(INCIDENT_TONES[lane] ?? "starting");
    if (right >= area.x) context.fillRect(left, area.y, Math.max(2, right - left), area.h);
  }
  context.restore();
}

// dygraphs writes its labels as HTML, so they may only ever be numbers and times.
function chart(view, key, point) {
  const { name, format } = MEASURES[key];
  const [plot, reading] = [element("div.plot", { ondblclick: () => view.choose({ zoom: null }) }), element("span.muted")];
  const node = element("figure", { dataset: { measure: key } }, element("figcaption", element("b", name), reading), plot);
  let graph;

  function read(time) {
    const known = view.series.intervals.filter((each) => each[key] && each.from <= view.range()[1]);
    const interval = time == null ? known.at(-1) : known.find((each) => each.from <= time && time <= each.to);
    if (!interval) return fill(reading);
    const { min, median, max, min_rank: least, max_rank: greatest, chosen } = interval[key];
    const hasBand = time != null && format(min) !== format(max);
    fill(reading,
      hasBand && `${format(min)} (rank ${least}) to ${format(max)} (rank ${greatest}) · `,
      chosen != null && [element("b.chosen", format(chosen)), " · "],
      element("b", format(median)));
  }

  function draw() {
    const rows = rowsOf(view.series.intervals, key);
    const options = {
      dateWindow: view.range(),
      valueRange: [0, null],
      colors: [colour("running"), colour("chosen")],
      gridLineColor: colour("line"),
      axisLineColor: colour("line"),
    };
    if (graph) {
      graph.resize();
      graph.updateOptions({ ...options, file: rows });
    } else {
      graph = new Dygraph(plot, rows, {
        ...options,
        labels: ["time", "median", "chosen"],
        customBars: true,
        fillAlpha: 0.2,
        strokeWidth: 1.5,
        gridLineWidth: 1,
        axisLabelFontSize: 11,
        includeZero: true,
        axes: {
          x: { drawGrid: false, ticker: (from, to, pixels) => timeTicks(from, to, pixels / 85) },
          y: { axisLabelFormatter: format, axisLabelWidth: 56, pixelsPerLabel: 24, labelsKMG2: key.endsWith("memory") },
        },
        underlayCallback: (...drawing) => shadeIncidents(view, ...drawing),
        zoomCallback: (from, to) => view.choose({ zoom: [from, to] }),
        highlightCallback: (_, time, __, row) => point(time, row),
        unhighlightCallback: () => point(null, false),
      });
      view.signal.addEventListener("abort", () => graph.destroy());
    }
  }
  return { key, node, draw, read, select: (row) => graph?.setSelection(row) };
}

export function charts(view) {
  const [grid, controls, missing] = [element("div.charts"), element("span.controls.muted"), element("div")];
  const all = Object.keys(MEASURES).map((key) => chart(view, key, point));
  let shown = [];
  let pointed = null; // The time under the mouse.
  grid.append(...all.map(({ node }) => node));

  function point(time, row) {
    pointed = time;
    for (const each of shown) each.select(row);
    describe();
  }

  function describe() {
    for (const each of shown) each.read(pointed);
    const hint = pointed == null ? "The median and the range of all ranks. Drag to zoom." : `At ${clock(pointed)}`;
    const undo = (text, change) => element("button.chip", { onclick: () => view.choose(change) }, `${text} ✕`);
    fill(controls,
      shown.length > 0 && element("span", hint),
      view.rank != null && element("span.chosen", undo(`Rank ${view.rank}`, { rank: null })),
      view.zoom && undo(`${moment(view.zoom[0])} to ${clock(view.zoom[1])}`, { zoom: null }));
  }

  function draw() {
    shown = all.filter(({ key }) => view.series?.intervals.some((interval) => interval[key]));
    grid.dataset.count = shown.length;
    for (const each of all) each.node.hidden = !shown.includes(each);
    for (const each of shown) each.draw();
    describe();
    const unknown = all.filter((each) => !shown.includes(each)).map(({ key }) => MEASURES[key].name);
    const text = shown.length ? `Unknown: ${unknown.join(", ")}.` : "Unknown: nothing has been measured.";
    fill(missing, view.seriesError ? note(view.seriesError) : view.series && unknown.length > 0 && note(text));
  }
  return { node: card("charts", "Over time", controls, grid, missing), draw };
}
