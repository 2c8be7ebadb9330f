// Asks ui/job_api.h.

const MIN_PERIOD_MS = 2000;
// A question that is costly to answer is asked so seldom that it takes a twentieth of the time.
const PERIOD_PER_ANSWER = 20;
const MAX_PERIOD_MS = 120000;

// Moves the token out of the address, so that a link which the user copies does not have it.
export function takeToken() {
  const fragment = new URLSearchParams(location.hash.slice(1));
  if (!fragment.has("token")) return;
  localStorage.setItem("token", fragment.get("token"));
  fragment.delete("token");
  history.replaceState(null, "", `#${fragment}`);
}

async function get(path, parameters, signal) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, { headers, signal }).catch(() => {
    throw new Error("hvdrun ui does not answer, so this page is out of date.");
  });
  if (response.status === 403) throw new Error("Open the address that hvdrun ui printed, with its token.");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// Asks at once and then again, while the page is visible and `isChanging()`, until `signal` aborts.
// The function that it returns begins anew, for other parameters.
export function watch({ path, parameters = () => ({}), show, showError, isChanging = () => true, signal }) {
  let current = new AbortController();
  signal.addEventListener("abort", () => current.abort());

  async function run(own) {
    const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
    while (!own.aborted) {
      // The question after the job's end is the last one.
      let again = isChanging();
      const start = performance.now();
      try {
        const answer = await get(path, parameters(), own);
        if (!own.aborted) show(answer);
      } catch (error) {
        if (!own.aborted) showError(error.message);
        again = true;
      }
      if (!again) return;
      const taken = performance.now() - start;
      await sleep(Math.min(MAX_PERIOD_MS, Math.max(MIN_PERIOD_MS, taken * PERIOD_PER_ANSWER)));
      while (document.hidden && !own.aborted) await sleep(500);
    }
  }

  function restart() {
    current.abort();
    current = new AbortController();
    if (!signal.aborted) run(current.signal);
  }
  restart();
  return restart;
}
