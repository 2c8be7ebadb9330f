import { takeToken } from "./api.js";
import { jobList } from "./job_list.js";
import { jobPage } from "./job_page.js";

let shown = new AbortController();

function showProblem(text) {
  Object.assign(document.getElementById("problem"), { textContent: text, hidden: !text });
}

function route() {
  takeToken();
  shown.abort();
  shown = new AbortController();
  showProblem("");
  const job = new URLSearchParams(location.hash.slice(1)).get("job");
  const main = document.querySelector("main");
  main.replaceChildren();
  if (job) jobPage(main, job, shown.signal, showProblem);
  else jobList(main, shown.signal, showProblem);
}

addEventListener("hashchange", route);
route();
