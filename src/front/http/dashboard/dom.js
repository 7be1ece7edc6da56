// Builds the page's nodes and formats its figures. Names, requests and replies come from strangers, so they
// only ever become text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(text, onClick, className = "quiet") {
  const node = element("button", className, text);
  node.addEventListener("click", onClick);
  return node;
}

export function table(head, rows, isMarked = () => false) {
  const row = (tag, cells, name) => element("tr", name, ...cells.map((cell) => element(tag, "", cell)));
  const body = rows.map((cells, index) => row("td", cells, isMarked(index) ? "called" : ""));
  return element("table", "", ...(head ? [row("th", head)] : []), ...body);
}

export const note = (text) => element("p", "note", text);
export const whole = (n) => Math.round(n).toLocaleString("en");
export const duration = (ms) => (ms < 1000 ? `${whole(ms)}\u00a0ms` : `${(ms / 1000).toFixed(1)}\u00a0s`);
export const joules = (n) => `${n.toFixed(Math.abs(n) < 10 ? 2 : 0)}\u00a0J`;
