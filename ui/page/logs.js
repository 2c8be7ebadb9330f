// A job's output, which the server searches as `hvdrun logs` does.

import { watch } from "./api.js";
import { card, element, fill, note } from "./dom.js";
import { moment } from "./format.js";

const FIRST_LINES = 200;
const MAX_LINES = 10000;
const TYPING_PAUSE_MS = 250;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

function lineOf(line) {
  const parts = /^(.*?\[[^\]]*\]<std(out|err)>:)(.*)$/s.exec(line.replace(TERMINAL_CODES, ""));
  if (!parts || line.startsWith("hvdrun:")) return element("div.own", line);
  return element("div", element(parts[2] === "err" ? "span.stderr" : "span.muted", parts[1]), parts[3]);
}

export function logs(view) {
  let [since, lines, pause, scrollTo] = [null, FIRST_LINES, 0, "end"];
  const oninput = () => {
    clearTimeout(pause);
    pause = setTimeout(search, TYPING_PAUSE_MS);
  };
  const field = (name, label) => element("input", { type: "search", name, placeholder: label, ariaLabel: label, spellcheck: false, oninput });
  const [grep, rank] = [field("grep", "Search, as with grep -E"), field("rank", "Ranks, as in 0,4-7")];
  const merge = element("input", { type: "checkbox", name: "merge", onchange: () => search() });
  const [start, text, remarks] = [element("span"), element("div.output", { tabIndex: 0 }), element("div")];
  const controls = element("span.controls", start, grep, rank, element("label.muted", merge, " Merge ranks"));
  const node = card("logs", "Logs", controls, text, remarks);

  function search(count = FIRST_LINES) {
    scrollTo = count > FIRST_LINES ? null : since == null ? "end" : "start";
    lines = count;
    const onclick = () => ((since = null), search());
    fill(start, since != null && element("button.chip", { onclick }, `From ${moment(since)} ✕`));
    ask();
  }

  function show({ logs: found }) {
    const fromEnd = text.scrollHeight - text.scrollTop;
    const follows = since == null && fromEnd - text.clientHeight < 20;
    const hasGrown = found.lines.length > text.childElementCount + FIRST_LINES / 2;
    // New lines would push away the ones that the user is reading or selecting.
    const isInUse = since == null && (!follows || text.contains(getSelection().focusNode) && !getSelection().isCollapsed);
    if (isInUse && !scrollTo && !hasGrown && view.isChanging()) return;
    fill(text, found.lines.map(lineOf));
    if (scrollTo === "start") text.scrollTop = 0;
    else if (scrollTo === "end" || follows) text.scrollTop = text.scrollHeight;
    else if (since == null) text.scrollTop = text.scrollHeight - fromEnd;
    scrollTo = null;
    const onclick = () => search(Math.min(MAX_LINES, lines * 5));
    fill(remarks,
      found.lines.length === 0 && note(grep.value || rank.value || since != null ? "No line matches." : "There is no output."),
      found.more && note(`These are the ${since == null ? "last" : "first"} ${lines.toLocaleString("en")} lines. `,
        lines < MAX_LINES ? element("button.link", { onclick }, "Show more") : "hvdrun logs prints all."),
      found.notices.map((notice) => note(notice)));
  }

  const ask = watch({
    path: `${view.path}/logs`,
    parameters: () => ({ grep: grep.value, rank: rank.value, merge: merge.checked ? 1 : null, since, lines }),
    show,
    showError: (message) => fill(remarks, element("p.note.stderr", message)),
    isChanging: view.isChanging,
    signal: view.signal,
  });

  function showFiltered(filter) {
    [since, rank.value, grep.value] = [filter.since ?? null, filter.rank ?? "", ""];
    search();
    node.scrollIntoView({ behavior: "smooth" });
  }
  return { node, show: showFiltered };
}
