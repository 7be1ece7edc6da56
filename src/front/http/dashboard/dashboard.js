// Names, requests and replies come from strangers, so they only ever become text nodes.

const REFRESH_MS = 2000;
const RANKED_TOOLS = 8;
const LISTED_TOOLS = 50;
const HISTORY = 60;

const $ = (id) => document.getElementById(id);
const history = { celsius: [], resident: [] };
let key = sessionStorage.getItem("key") ?? "";
let trial = new AbortController();

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const note = (text) => element("p", "note", text);
const whole = (n) => Math.round(n).toLocaleString("en");
const duration = (ms) => (ms < 1000 ? `${whole(ms)}\u00a0ms` : `${(ms / 1000).toFixed(1)}\u00a0s`);
const megabytes = (bytes) => `${whole(bytes / 1e6)} MB`;
const joules = (n) => `${n.toFixed(Math.abs(n) < 10 ? 2 : 0)}\u00a0J`;
const saved = (short, full) => `${whole(100 * Math.abs(1 - short / full))}% ${short > full ? "more" : "less"}`;

function table(head, rows, isMarked = () => false) {
  const row = (tag, cells, name) => element("tr", name, ...cells.map((cell) => element(tag, "", cell)));
  const body = rows.map((cells, index) => row("td", cells, isMarked(index) ? "offered" : ""));
  return element("table", "", ...(head ? [row("th", head)] : []), ...body);
}

function sparkline(values) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, line, top] = [make("svg"), make("polyline"), Math.max(...values) || 1];
  const points = values.map((value, index) => `${index / (values.length - 1)},${1 - value / top}`);
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  line.setAttribute("points", points.join(" "));
  svg.append(line);
  return svg;
}

function tile(title, figure, detail, values = []) {
  const chart = values.length > 1 ? [sparkline(values)] : [];
  return element("div", "card", note(title), element("p", "figure", figure ?? "–"), note(detail), ...chart);
}

async function api(path, body, signal) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...sent });
  $("login").hidden = response.status !== 401;
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Error(reply.error.message), { status: response.status });
  return reply;
}

function liveTiles({ totals, machine, health }) {
  const series = (field) => totals.recent.map((answer) => answer[field]).filter((value) => value !== null);
  const [latency, tokens, energy] = ["latency_ms", "prompt_tokens", "joules"].map(series);
  const last = (values, format) => (values.length ? format(values.at(-1)) : null);
  const median = [...latency].sort((a, b) => a - b)[latency.length >> 1];
  const [zone, celsius] = Object.entries(machine.celsius).sort((a, b) => b[1] - a[1])[0] ?? [];
  for (const [name, value] of [["celsius", celsius], ["resident", machine.resident_bytes]]) {
    history[name] = value == null ? [] : [...history[name], value].slice(-HISTORY);
  }
  const mark = machine.simulated ? " (simulated)" : "";
  const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);
  const power = machine.watts === null ? "no power sensor" : `${machine.watts.toFixed(1)} W now${mark}`;
  const heat = last(history.celsius, (degrees) => `${degrees.toFixed(1)} °C`);
  const memory = last(history.resident, megabytes);
  return [
    tile("Requests", whole(sum(totals.requests)), `${health.queue} in progress, ${sum(totals.errors)} refused`),
    tile("Latency", last(latency, duration), latency.length ? `median ${duration(median)}` : "none yet", latency),
    tile("Prompt tokens", last(tokens, whole), `${whole(totals.prompt_tokens)} in all`, tokens),
    tile("Energy", last(energy, joules), power, energy),
    tile("Temperature", heat, zone ? `${zone}${mark}` : "no thermal sensor", history.celsius),
    tile("Memory", memory, `${megabytes(machine.available_bytes)} free${mark}`, history.resident),
  ];
}

function savingTiles({ totals, machine }) {
  const { requests, same_calls, shortlist, full } = totals.compared;
  const unmeasured = "needs a comparison";
  const versus = (title, short, long, format, missing, mark = "") =>
    long
      ? tile(title, saved(short, long), `${format(short)} against ${format(long)}${mark}`)
      : tile(title, null, missing);
  const noEnergy = machine.watts === null ? "no power sensor" : unmeasured;
  const mark = machine.simulated ? " (simulated)" : "";
  return [
    versus("Prompt tokens, all requests", totals.prompt_tokens, totals.full_prompt_tokens, whole, "none yet"),
    versus("Time, compared requests", shortlist.latency_ms, full.latency_ms, duration, unmeasured),
    versus("Energy, compared requests", shortlist.joules, full.joules, joules, noEnergy, mark),
    tile("Same calls as the full list", requests ? `${same_calls} of ${requests}` : null, requests ? "" : unmeasured),
  ];
}

function toolCounts(tools) {
  const used = Object.entries(tools).sort(([, a], [, b]) => b.called - a.called || b.offered - a.offered);
  if (!used.length) return [note("No tool has been offered yet.")];
  const rows = used.slice(0, LISTED_TOOLS).map(([name, uses]) => [name, whole(uses.offered), whole(uses.called)]);
  const more = used.length > LISTED_TOOLS ? [note(`${used.length - LISTED_TOOLS} more are in /metrics.`)] : [];
  return [table(["Tool", "Offered", "Called"], rows), ...more];
}

function showState(text, isBad) {
  if ($("state").textContent !== text) $("state").textContent = text;
  $("state").classList.toggle("error", isBad);
}

async function refresh() {
  try {
    const stats = await api("v1/stats");
    const { status, warm, tools } = stats.health;
    $("about").textContent = `${stats.model} on ${stats.device}, ${whole(tools)} tools`;
    showState(status !== "ok" ? "The model is stuck" : warm ? "Ready" : "Warming up", status !== "ok");
    $("executes").hidden = !stats.executes;
    // A comparison would run each call twice.
    $("compare").disabled = stats.executes;
    $("compare").checked &&= !stats.executes;
    $("reload-error").hidden = !stats.reload_error;
    $("reload-error").textContent = `The tools were not reloaded: ${stats.reload_error}`;
    $("live").replaceChildren(...liveTiles(stats));
    $("saving").replaceChildren(...savingTiles(stats));
    $("tools").replaceChildren(...toolCounts(stats.totals.tools));
  } catch (error) {
    showState(error.status === 401 ? "Needs the API key" : "Not connected", true);
  }
}

function answer(calls, text, record) {
  const lines = calls.map((call) => `${call.name}(${call.arguments})`);
  const cutOff = record.finish === "length" ? "[cut off]" : "";
  const { energy, menu } = record;
  const doubts = [energy?.simulated && "simulated", energy?.low_confidence && "uncertain"].filter(Boolean);
  const rows = [
    ["Strategy", record.strategy],
    ["Tools in the prompt", `${menu.length} of ${whole(record.catalog_tools)}`],
    ["Prompt tokens", `${whole(record.prompt_tokens)} (${whole(record.cached_tokens)} cached)`],
    ["Latency", duration(record.latency_ms.total)],
    ["Energy", energy ? joules(energy.joules) : "no sensor"],
  ];
  const remarks = [
    menu.length > 0 && menu.length < record.catalog_tools && `Menu: ${menu.join(", ")}`,
    record.prefix === "cold" && "These tools were not cached yet, so this took longer than it will again.",
    doubts.length > 0 && `The energy figure is ${doubts.join(" and ")}.`,
    ...(record.warnings ?? []),
  ];
  const reply = element("pre", "", [text, ...lines, cutOff].filter(Boolean).join("\n"));
  return [reply, table(null, rows), ...remarks.filter(Boolean).map(note)];
}

function shortAnswer({ choices: [{ message }], shortlist }) {
  return answer((message.tool_calls ?? []).map((call) => call.function), message.content, shortlist);
}

function fullAnswer({ error, calls, text, record }) {
  if (error) throw new Error(error.message);
  return answer(calls.map(({ name, arguments: values }) => ({ name, arguments: JSON.stringify(values) })), text, record);
}

function ranking({ tools }, menu) {
  const rows = tools.map((tool) => [tool.server ? `${tool.server}: ${tool.name}` : tool.name, tool.score.toFixed(2)]);
  // Where servers share a name, the menu has it under the server's prefix.
  const names = ({ name, server }) => [name, `${server?.replace(/[^\p{L}\p{N}-]/gu, "_")}__${name}`];
  return [table(["Tool", "Score"], rows, (index) => names(tools[index]).some((name) => menu.includes(name)))];
}

async function tryRequest(query, compare) {
  trial.abort();
  const { signal } = (trial = new AbortController());
  const show = async (id, nodes) => {
    const shown = await nodes.catch((error) => [element("p", "error", error.message)]);
    if (!signal.aborted) $(id).replaceChildren(...shown);
  };
  $("result").hidden = false;
  $("full-column").hidden = !compare;
  for (const id of ["ranking", "short"]) $(id).replaceChildren(note("Working…"));
  $("full").replaceChildren(note("Working… The first time, the model has to read every tool."));

  const found = api("v1/search", { query, k: RANKED_TOOLS }, signal);
  await show("ranking", found.then((found) => ranking(found, [])));
  const request = { messages: [{ role: "user", content: query }], max_tokens: 256, shortlist: { compare } };
  const reply = api("v1/chat/completions", request, signal);
  await show("short", reply.then(shortAnswer));
  const menu = await reply.then(({ shortlist }) => shortlist.menu, () => []);
  await show("ranking", found.then((found) => ranking(found, menu)));
  if (compare) await show("full", reply.then(({ shortlist }) => fullAnswer(shortlist.baseline ?? noBaseline)));
  await refresh();
}

const noBaseline = { error: { message: "A fixed phrase is answered without the model." } };

$("try").addEventListener("submit", (event) => {
  event.preventDefault();
  tryRequest($("request").value, $("compare").checked);
});

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  sessionStorage.setItem("key", key);
  refresh();
});

async function poll() {
  if (!document.hidden && $("login").hidden) await refresh();
  setTimeout(poll, REFRESH_MS);
}

poll();
