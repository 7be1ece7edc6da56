// Follows the daemon's state, and asks for its key.

import { api, hasKey, setKey } from "./api.js";
import { $, whole } from "./dom.js";
import { showFigures } from "./figures.js";
import { listen, onConnected } from "./trial.js";

const REFRESH_MS = 2000;
// The figures never wait for the model, so a daemon that takes longer than this has hung.
const PATIENCE_MS = 4000;

let latest = 0;

function showState(text, { isBad = false, isStale = false }) {
  if ($("state").textContent !== text) $("state").textContent = text;
  $("state").classList.toggle("error", isBad);
  $("figures").classList.toggle("stale", isStale);
}

function showStats(stats) {
  const { status, warm, tools } = stats.health;
  showState(status !== "ok" ? "The model is stuck" : warm ? "Ready" : "Warming up", { isBad: status !== "ok" });
  $("login").hidden = $("key-error").hidden = true;
  $("about").textContent = `${stats.model} on ${stats.device}, ${whole(tools)} tools`;
  $("reload-error").hidden = !stats.reload_error;
  $("reload-error").textContent = `The tools were not reloaded: ${stats.reload_error}`;
  showFigures(stats);
  onConnected(stats);
}

function showFailure(error) {
  let state = error.cause?.name === "TimeoutError" ? "Not answering" : "Not connected";
  if (error.status === 401) {
    state = "Needs the API key";
    $("login").hidden = false;
    $("key-error").hidden = !hasKey();
    setKey("");
  } else if (error.status) {
    state = error.message;
  }
  showState(state, { isBad: true, isStale: true });
}

async function refresh() {
  const turn = ++latest;
  const show = await api("v1/stats", { signal: AbortSignal.timeout(PATIENCE_MS) }).then(
    (stats) => () => showStats(stats),
    (error) => () => showFailure(error),
  );
  if (turn === latest) show();
}

async function poll() {
  try {
    if (!document.hidden && $("login").hidden) await refresh();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  refresh();
});

listen(refresh);
poll();
