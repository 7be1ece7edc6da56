// Tries a request: shows what became of it, and lets the owner confirm its call or correct its tool.

import { api, chat } from "./api.js";
import { $, button, duration, element, joules, note, table, whole } from "./dom.js";

const RANKED_TOOLS = 8;
const MAX_TOKENS = 256;
// Below this, a wait is only the passing of the request between threads.
const NOTABLE_WAIT_MS = 20;
const REASONS = {
  unsure: "not sure enough",
  missing_value: "a value is missing",
  unlisted_value: "a value is not listed",
  out_of_range: "a value is out of range",
  denied: "not allowed",
  other_step: "another step was withheld",
  incomplete: "the request is incomplete",
};

let trial = new AbortController();
// The request that the page shows, and the calls that it led to.
let subject = { request: "", called: [] };
let hasTools = true;
// The replies to a call that is read back, which an overlay may have put in another language.
let yesAndNo = [];
let afterTrial;

const toolName = ({ name, server }) => (server ? `${server}: ${name}` : name);
const callText = (call) => `${call.name}(${JSON.stringify(call.arguments ?? {})})`;
const parsedCall = ({ function: call }) => ({ name: call.name, arguments: JSON.parse(call.arguments) });
const workMs = ({ latency_ms }) => latency_ms.total - latency_ms.queue;
const errorNote = (error) => element("p", error.isOffline ? "error offline" : "error", error.message);
// With --execute, the daemon has dealt with these itself.
const stepCalls = (record) => (record.steps ?? []).flatMap((step) => step.calls);

function outcome({ calls, text, record }) {
  const [ran, withheld, pending] = [stepCalls(record), record.withheld ?? [], record.pending ?? []];
  const held = (call, why) => element("p", "held", element("code", "", callText(call)), ` ${why}`);
  return [
    calls.length > 0 && element("pre", "called", calls.map(callText).join("\n")),
    ...ran.map((call) => element("pre", call.outcome === "ok" ? "called" : "", `${toolName(call)}: ${call.outcome}`)),
    calls.length + ran.length === 0 && element("p", "verdict", "No tool was called"),
    ...withheld.map((call) => held(call, `was withheld: ${REASONS[call.reason] ?? call.reason}. ${call.detail ?? ""}`)),
    ...pending.map((call) => held(call, "awaits confirmation: the request has a guarded tool.")),
    (text || record.finish === "length") && element("pre", "", text, record.finish === "length" ? " [cut off]" : ""),
  ].filter(Boolean);
}

function costs(record) {
  const { confidence, energy, menu, considered = [] } = record;
  const doubts = [energy?.simulated && "simulated", energy?.low_confidence && "uncertain"].filter(Boolean);
  const rows = [
    // Rounded down, so that no doubt reads as certainty.
    confidence !== null && ["Confidence", `${Math.floor(100 * confidence + 1e-4)}%`],
    ["Strategy", record.strategy],
    ["Tools in the prompt", `${menu.length} of ${whole(record.catalog_tools)}`],
    ["Prompt tokens", `${whole(record.prompt_tokens)} (${whole(record.cached_tokens)} cached)`],
    ["Time", duration(workMs(record))],
    record.latency_ms.queue >= NOTABLE_WAIT_MS && ["Waiting for its turn", duration(record.latency_ms.queue)],
    ["Energy", energy ? joules(energy.joules) : "not measured"],
  ];
  const remarks = [
    menu.length > 0 && record.strategy !== "full" && `Menu: ${menu.join(", ")}`,
    considered.length > 0 && `Also considered: ${considered.join(", ")}`,
    doubts.length > 0 && `The energy figure is ${doubts.join(" and ")}.`,
    ...(record.warnings ?? []),
  ];
  return [table(null, rows.filter(Boolean)), ...remarks.filter(Boolean).map(note)];
}

function comparison(short, full) {
  const ratio = workMs(full) / workMs(short);
  const times = Math.max(ratio, 1 / ratio).toFixed(1);
  const verdict = times === "1.0" ? "Both took the same time." : `The ${ratio > 1 ? "short" : "full"} list was ${times} times as fast.`;
  const [cold, warm] = short.prefix === "cold" ? ["short", "full"] : ["full", "short"];
  const uneven = ` This is cold against warm: the ${cold} list's tools were not cached, and the ${warm} list's were.`;
  return short.prefix === full.prefix ? verdict : verdict + uneven;
}

// The answer goes back with the whole conversation, since the daemon keeps none.
function confirmation(messages, { text, record }) {
  if (!record.pending?.length) return [];
  const reply = (content) => () => run([...messages, { role: "assistant", content: text }, { role: "user", content }], false);
  const buttons = yesAndNo.map((word, index) => word && button(word, reply(word), index ? "quiet" : ""));
  return [element("p", "row answers", ...buttons.filter(Boolean))];
}

async function correct(text, tool) {
  const change = (options, done) =>
    api("v1/examples", options).then(done, (error) => [errorNote(error)]).then((nodes) => $("correction").replaceChildren(...nodes));
  const forget = () => change({ method: "DELETE", body: { text } }, () => ["The correction is forgotten."]);
  const saved = () => [`Saved: “${text}” now goes to ${toolName(tool)}. `, button("Forget it", forget)];
  await change({ body: { text, tool: tool.name, server: tool.server } }, saved);
}

// `request` is what a click on a tool corrects, and `called` the calls that it led to.
function ranking(tools, { request, called }) {
  // A streamed call names no server. Where servers share a tool's name, it has the server's as a prefix.
  const label = ({ name, server }) => `${server?.replace(/[^\p{L}\p{N}-]/gu, "_")}__${name}`;
  const isCallOf = (tool, { name, server = tool.server }) => name === label(tool) || (name === tool.name && server === tool.server);
  const isCalled = (tool) => called.some((call) => isCallOf(tool, call));
  const row = (tool) => {
    const choose = button("Use this", () => correct(request, tool));
    choose.setAttribute("aria-label", `Use ${toolName(tool)} for this`);
    return [toolName(tool), tool.score.toFixed(2), choose];
  };
  return table(["Tool", "Score", ""], tools.map(row), (index) => isCalled(tools[index]));
}

// Starts ranking the tools for `query`. The function that it returns shows them.
function rank(query, signal) {
  const found = hasTools ? api("v1/search", { body: { query, k: RANKED_TOOLS }, signal }) : Promise.resolve({ tools: [] });
  const settled = found.then(({ tools }) => ({ tools }), (error) => ({ error }));
  return async (subject) => {
    const { tools, error } = await settled;
    if (!signal.aborted) $("ranking").replaceChildren(error ? errorNote(error) : ranking(tools, subject));
  };
}

async function run(messages, compare) {
  trial.abort();
  const { signal } = (trial = new AbortController());
  subject = { request: messages[0].content, called: [] };
  $("result").hidden = false;
  $("full-column").hidden = !compare;
  $("other").value = "";
  for (const id of ["comparison", "correction"]) $(id).replaceChildren();
  for (const id of ["ranking", "short"]) $(id).replaceChildren(note("Working…"));
  $("full").replaceChildren(note("Working… The first time, the model has to read every tool."));

  const showRanking = rank(subject.request, signal);
  showRanking(subject);
  const streamed = { calls: [], text: "" };
  let answer;
  try {
    for await (const chunk of chat({ messages, max_tokens: MAX_TOKENS, shortlist: { compare } }, signal)) {
      const { content, tool_calls = [] } = chunk.choices[0].delta;
      streamed.text += content ?? "";
      streamed.calls.push(...tool_calls.map(parsedCall));
      // The preview comes before the full list is tried, and the last chunk after it.
      const told = chunk.shortlist_preview ?? (chunk.shortlist && { ...streamed, record: chunk.shortlist });
      if (!told) continue;
      answer = told;
      $("short").replaceChildren(...outcome(answer), ...confirmation(messages, answer), ...costs(answer.record));
      subject.called = [...answer.calls, ...stepCalls(answer.record)];
      if (!$("other").value) showRanking(subject);
    }
    if (compare) showBaseline(answer.record);
  } catch (error) {
    if (signal.aborted) return;
    for (const id of answer ? ["full"] : ["short", "full"]) $(id).replaceChildren(errorNote(error));
  }
  afterTrial();
}

function showBaseline(record) {
  const { baseline } = record;
  if (!baseline) return $("full").replaceChildren(note("This was answered without the model."));
  if (baseline.error) return $("full").replaceChildren(errorNote(baseline.error));
  $("full").replaceChildren(...outcome(baseline), ...costs(baseline.record));
  $("comparison").textContent = comparison(record, baseline.record);
}

export function onConnected({ executes, health, yes_and_no }) {
  yesAndNo = yes_and_no;
  hasTools = health.tools > 0;
  $("ranking-column").hidden = !hasTools;
  $("executes").hidden = !executes;
  // A comparison would run each call twice.
  $("compare").disabled = executes;
  $("compare").checked &&= !executes;
  for (const stale of document.querySelectorAll(".offline")) {
    stale.replaceWith(note("This got no answer, and the daemon is back now."));
  }
}

// Calls `after` whenever a request has ended.
export function listen(after) {
  afterTrial = after;
  $("try").addEventListener("submit", (event) => {
    event.preventDefault();
    run([{ role: "user", content: $("request").value }], $("compare").checked);
  });
  $("find").addEventListener("submit", (event) => {
    event.preventDefault();
    rank($("other").value.trim() || subject.request, trial.signal)(subject);
  });
}
