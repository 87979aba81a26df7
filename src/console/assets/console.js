// The pages work without this. It adds the theme button, refreshing and the live feed.
"use strict";

const root = document.documentElement;
const isPaused = () => document.getElementById("pause")?.getAttribute("aria-pressed") === "true";

/**
 * An element that the server always renders.
 * @param {string} selector
 * @param {ParentNode} within
 */
function find(selector, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof HTMLElement)) throw new Error(`the page has no ${selector}`);
  return found;
}

/** @param {string} [chosen] The theme to remember. Storage may be forbidden. */
function applyTheme(chosen) {
  if (chosen) root.dataset.theme = chosen;
  try {
    if (chosen) localStorage.setItem("theme", chosen);
    root.dataset.theme = localStorage.getItem("theme") ?? "";
  } catch {
    // The choice then lasts for this page only.
  }
}

function offerTheme() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const other = () => {
    const preferred = prefersDark.matches ? "dark" : "light";
    return (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
  };
  const button = find("#theme");
  const label = () => (button.textContent = other() === "dark" ? "Dark" : "Light");
  button.addEventListener("click", () => {
    applyTheme(other());
    label();
  });
  prefersDark.addEventListener("change", label);
  label();
  button.hidden = false;
}

function offerPause() {
  const button = document.getElementById("pause");
  if (!button) return;
  button.addEventListener("click", () => button.setAttribute("aria-pressed", String(!isPaused())));
  button.hidden = false;
}

/** @param {string} cause Empty if the page is current. */
function showStale(cause) {
  find("#cause").textContent = cause;
  find("#stale").hidden = !cause;
}

/**
 * Changes nodes in place, so that focus, scrolling and what was typed are kept.
 * @param {Node} shown
 * @param {Node} fresh
 */
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element) || shown.nodeName !== fresh.nodeName) {
    shown.parentNode?.replaceChild(fresh, shown);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const [old, wanted] = [[...shown.childNodes], [...fresh.childNodes]];
  for (const [index, node] of wanted.entries()) {
    if (old[index]) patch(old[index], node);
    else shown.append(node);
  }
  for (const node of old.slice(wanted.length)) node.remove();
}

async function refresh() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
    if (response.status === 401) return showStale("the sign-in has ended. Reload to sign in again.");
    if (!response.ok) return showStale(`the agent answers ${response.status}. Reload to see why.`);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const part of ["#content", "#age"]) patch(find(part), find(part, page));
    showStale("");
  } catch {
    showStale("the agent does not answer.");
  }
}

function keepFresh() {
  const seconds = Number(find("#content").dataset.refresh);
  if (!seconds) return;
  setTimeout(async () => {
    const isInUse = getSelection()?.type === "Range";
    if (!document.hidden && !isPaused() && !isInUse) await refresh();
    keepFresh();
  }, seconds * 1000);
}

/** @param {number | null} millis */
function duration(millis) {
  if (millis === null) return "–";
  return millis >= 1000 ? `${(millis / 1000).toFixed(1)} s` : `${millis.toFixed(millis < 10 ? 1 : 0)} ms`;
}

/** @param {Record<string, any>} flow */
function flowRow(flow) {
  /** @param {string} id */
  const copy = (id) => find("*", /** @type {HTMLTemplateElement} */ (find(`#${id}`)).content).cloneNode(true);
  const row = /** @type {HTMLTableRowElement} */ (copy("row"));
  const [time, route, state, latency, id] = row.cells;
  const link = find("a", time);
  link.setAttribute("href", `/flows/${encodeURIComponent(flow.id)}`);
  link.textContent = (flow.requestedAt ?? flow.repliedAt ?? "").slice(11, 23);
  route.childNodes[0].textContent = flow.requestAddress ?? "–";
  state.append(copy(flow.state));
  latency.textContent = duration(flow.latencyMs);
  id.childNodes[0].textContent = flow.correlationId ?? flow.requestMessageId ?? "–";
  row.id = `flow-${flow.id}`;
  return row;
}

function followFeed() {
  const MOST_ROWS = 200;
  const feed = document.getElementById("feed");
  if (!feed) return;
  const rows = find("tbody", feed);
  /** @param {string} text */
  const say = (text) => (find("#feed-status").textContent = text);
  /** @type {Record<string, any>[]} */
  const waiting = [];
  /** @param {string} greeting */
  const connect = (greeting) => {
    const socket = new WebSocket(location.origin.replace(/^http/, "ws") + feed.dataset.source);
    socket.onopen = () => {
      showStale("");
      say(greeting);
    };
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.type === "lagged") say("Connected, but some flows came too fast to show. Flows has them all.");
      else if (waiting.push(event.flow) > MOST_ROWS) waiting.shift();
    };
    socket.onclose = () => {
      showStale("the feed is closed, and is being tried again.");
      say("Not connected.");
      setTimeout(() => connect("Connected again. Flows has those that came in between."), 2000);
    };
  };
  connect("Connected. Flows show here as they are stored or change state.");
  setInterval(() => {
    if (isPaused()) return;
    for (const flow of waiting.splice(0)) {
      document.getElementById(`flow-${flow.id}`)?.remove();
      rows.prepend(flowRow(flow));
    }
    while (rows.children.length > MOST_ROWS) rows.lastChild?.remove();
  }, 250);
}

// Before the first paint.
applyTheme();

addEventListener("DOMContentLoaded", () => {
  offerTheme();
  offerPause();
  keepFresh();
  followFeed();
});
