// Every rank as a cell in its host's row, and a table of the ranks that stand out.

import { card, element, fill, note, swatch, table } from "./dom.js";
import { MEASURES, counted } from "./format.js";

const MAX_ROWS = 16;
const ROWS_OF_A_LARGE_JOB = 6;
// More cells could not be searched by eye, and would take seconds to draw.
const MAX_HOSTS = 256;
const TONES = {
  running: "training", waiting: "stalled", stopped: "failure", lost: "failure", straggler: "straggler",
  starting: "starting", "in init": "starting", joined: "running", "shut down": "starting",
};

function stateOf(rank, job) {
  // hvdrun itself ends the other ranks of a job that has failed or is stopped.
  const isCause = job.state !== "stopped" && (job.failed_rank ?? rank.rank) === rank.rank;
  if (rank.signal != null) return [`${isCause ? "killed" : "ended"} by signal ${rank.signal}`, isCause ? "failure" : "starting"];
  if (rank.exit_code != null) return [`exited with ${rank.exit_code}`, rank.exit_code ? "failure" : "training"];
  const state = rank.straggler && rank.activity === "running" ? "straggler" : rank.activity ?? rank.state;
  return [state, TONES[state] ?? "recovering"];
}

const usesMeans = (view) => view.zoom != null || !view.job.live;

function ranksOf(view) {
  return view.job.ranks.map((rank) => {
    const [state, tone] = stateOf(rank, view.job);
    const mean = (key) => [key, view.series?.means[key]?.[rank.rank]];
    return { ...rank, ...(usesMeans(view) && Object.fromEntries(Object.keys(MEASURES).map(mean))), state, tone };
  });
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) groups.get(item[key])?.push(item) ?? groups.set(item[key], [item]);
  return groups;
}

// In a stall it is the one rank that does not wait that matters, so a rare state comes first.
function byStandingOut(ranks, key, view) {
  const states = groupBy(ranks, "state");
  const values = ranks.map((rank) => rank[key]).filter((value) => value != null).sort((a, b) => a - b);
  const distance = (rank) => Math.abs(rank[key] - values[values.length >> 1]) || 0;
  const rarity = (rank) => (key === "state" ? -states.get(rank.state).length : distance(rank));
  const priority = ({ rank }) => 2 * (rank === view.rank) + (key === "state" && rank === view.job.failed_rank);
  const order = (a, b) => priority(b) - priority(a) || rarity(b) - rarity(a);
  return [...ranks].sort(order);
}

// Each host with its ranks. Of too many, it is those whose ranks stand out most.
function hostsToShow(hosts, ordered) {
  if (hosts.size <= MAX_HOSTS) return [...hosts];
  const names = new Set(ordered.map((rank) => rank.host));
  const shown = new Set([...names].slice(0, MAX_HOSTS));
  return [...hosts].filter(([name]) => shown.has(name));
}

export function ranks(view) {
  const [grid, legend, list] = [element("div.hosts"), element("div.legend"), element("div.wide")];
  const options = [["state", "State"], ...Object.entries(MEASURES).map(([key, { name }]) => [key, name])]
    .map(([value, name]) => element("option", { value }, name));
  const colouring = element("select", { onchange: draw }, options);
  const controls = element("span.controls", legend, element("label.muted", "Colour by ", colouring));
  const text = (rank, key) => (rank[key] == null ? "–" : MEASURES[key].format(rank[key]));
  const chooser = ({ rank }) => ({ onclick: () => view.choose({ rank: rank === view.rank ? null : rank }) });

  function drawGrid(all, key, hosts) {
    const most = key === "state" ? 0 : all.reduce((max, rank) => Math.max(max, rank[key] ?? 0), 0);
    const shade = (rank) => `color-mix(in srgb, var(--running) ${Math.round(8 + (92 * rank[key]) / (most || 1))}%, var(--card))`;
    // In a large job the commonest state is pale, so that the others stand out.
    const states = [...groupBy(all, "state")].sort((a, b) => b[1].length - a[1].length);
    const look = (rank) => (all.length > MAX_ROWS && rank.state === states[0][0] ? `${rank.tone}.pale` : rank.tone);
    const cell = (rank) => {
      const title = `Rank ${rank.rank}: ${key === "state" ? rank.state : text(rank, key)}`;
      return element(`button.cell.${key === "state" ? look(rank) : "none"}`, chooser(rank),
        { title, ariaLabel: title, ariaPressed: String(rank.rank === view.rank) },
        key !== "state" && rank[key] != null && { style: { background: shade(rank) } });
    };
    const longest = (measure) => hosts.reduce((max, host) => Math.max(max, measure(host)), 0);
    grid.style.setProperty("--name", `${Math.min(24, longest(([name]) => name.length)) + 0.5}ch`);
    grid.style.setProperty("--cell", all.length > 128 ? "13px" : "20px");
    grid.style.setProperty("--cells", Math.min(32, longest(([, own]) => own.length)));
    fill(grid, hosts.map(([name, own]) => element("div.host", element("code", { title: name }, name), element("div", own.map(cell)))));
    fill(legend, key === "state"
      ? states.map(([state, own]) => element("span", swatch(look(own[0])), `${own.length.toLocaleString("en")} ${state}`))
      : element("span", MEASURES[key].format(0), element("i.scale"), MEASURES[key].format(most)));
  }

  function drawTable(all, ordered, hosts, known) {
    const isLarge = all.length > MAX_ROWS;
    const row = (rank) => element(rank.rank === view.rank ? "tr.selected" : "tr",
      element("td", element("button.link", chooser(rank), `Rank ${rank.rank}`)),
      element("td", element("code", rank.host)),
      element("td", swatch(rank.tone), rank.state),
      known.map((each) => element("td.number", text(rank, each))),
      element("td.rest", { title: rank.operation ?? "" }, element("code", rank.operation)),
      element("td", element("button.link", { onclick: () => view.showLogs({ rank: rank.rank }) }, "Logs")));
    const headings = ["Rank", "Host", "State", ...known.map((each) => `${MEASURES[each].name}>`), view.job.live ? "Operation" : "", ""];
    const remarks = [
      hosts > MAX_HOSTS && `The cells are those of the ${MAX_HOSTS} of ${counted(hosts, "host")} that stand out most. `,
      isLarge && `The table has the ${ROWS_OF_A_LARGE_JOB} of ${counted(all.length, "rank")} that stand out most. Click a cell to add its rank, here and in the charts. `,
      usesMeans(view) && known.length > 0 && `Figures are means over ${view.zoom ? "the chosen time" : "the whole job"}.`,
    ].filter(Boolean);
    fill(list,
      all.length ? table(headings, (isLarge ? ordered.slice(0, ROWS_OF_A_LARGE_JOB) : all).map(row)) : note("No rank has started."),
      remarks.length > 0 && note(remarks));
  }

  function draw() {
    const all = ranksOf(view);
    const known = Object.keys(MEASURES).filter((key) => all.some((rank) => rank[key] != null));
    for (const option of options.slice(1)) option.disabled = !known.includes(option.value);
    const hosts = groupBy(all, "host");
    const ordered = byStandingOut(all, colouring.value, view);
    drawGrid(all, colouring.value, hostsToShow(hosts, ordered));
    drawTable(all, ordered, hosts.size, known);
  }
  return { node: card("ranks", "Ranks by host", controls, grid, list), draw };
}
