// The daemon's live figures and totals.

import { $, duration, element, joules, note, table, whole } from "./dom.js";

const LISTED_TOOLS = 50;
const HISTORY = 60;

let history = {};

const megabytes = (bytes) => `${whole(bytes / 1e6)} MB`;
const saved = (short, full) => `${whole(100 * Math.abs(1 - short / full))}% ${short > full ? "more" : "less"}`;

function median(values) {
  const [sorted, middle] = [values.toSorted((a, b) => a - b), (values.length - 1) / 2];
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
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

function liveTiles({ totals, machine, health }) {
  const series = (field) => totals.recent.map((answer) => answer[field]).filter((value) => value !== null);
  const [latency, tokens, energy] = ["latency_ms", "prompt_tokens", "joules"].map(series);
  const last = (values, format) => (values.length ? format(values.at(-1)) : null);
  const [zone, celsius] = Object.entries(machine.celsius).sort((a, b) => b[1] - a[1])[0] ?? [];
  for (const [name, value] of [["celsius", celsius], ["resident", machine.resident_bytes]]) {
    history[name] = value == null ? [] : [...history[name], value].slice(-HISTORY);
  }
  const mark = machine.simulated ? " (simulated)" : "";
  const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);
  const { invalid_api_key: keyless, ...refusals } = totals.errors;
  const others = `${health.queue} in progress, ${sum(refusals)} refused${keyless ? `, ${keyless} without the right key` : ""}`;
  const power = machine.watts === null ? "no power sensor" : `${machine.watts.toFixed(1)} W now${mark}`;
  const heat = last(history.celsius, (degrees) => `${degrees.toFixed(1)} °C`);
  const memory = last(history.resident, megabytes);
  return [
    tile("Requests", whole(sum(totals.requests)), others),
    tile("Latency", last(latency, duration), latency.length ? `median ${duration(median(latency))}` : "none yet", latency),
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
  const cold = shortlist.cold === full.cold ? "" : `; not cached in ${shortlist.cold} against ${full.cold}`;
  return [
    versus("Prompt tokens, all requests", totals.prompt_tokens, totals.full_prompt_tokens, whole, "none yet"),
    versus("Time, compared requests", shortlist.latency_ms, full.latency_ms, duration, unmeasured, cold),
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

export function showFigures(stats) {
  if (history.started !== stats.started) history = { started: stats.started, celsius: [], resident: [] };
  $("live").replaceChildren(...liveTiles(stats));
  $("saving").replaceChildren(...savingTiles(stats));
  $("tools").replaceChildren(...toolCounts(stats.totals.tools));
}
