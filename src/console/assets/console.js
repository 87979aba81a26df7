// The pages work without this. It adds the theme button, refreshing, the progress of a search, and the
// live feed.
"use strict";

const SIGNED_OUT = "the sign-in has ended. Reload to sign in again.";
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

/** @param {Element} element */
const identity = (element) => `${element.nodeName} ${element.getAttribute("data-key")}`;

/**
 * Changes nodes in place, so that focus, scrolling and what was typed are kept. An element with another
 * `data-key` is replaced, or the focus would end up on the button of another thing.
 * @param {Node} shown
 * @param {Node} fresh
 */
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element && fresh instanceof Element) || identity(shown) !== identity(fresh)) {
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
    if (response.status === 401) return showStale(SIGNED_OUT);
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

/** Shows how far the agent has read a queue, while the browser waits for the page or the download. */
function offerScanProgress() {
  const POLL_MILLIS = 400;
  const MOST_EMPTY_POLLS = 25;
  const banner = find("#scan");
  let latest = 0;
  const end = () => {
    latest += 1;
    banner.hidden = true;
  };
  /** @param {URLSearchParams} query */
  const follow = async (query) => {
    if (!query.has("queue")) return;
    const own = ++latest;
    const place = new URLSearchParams({ broker: query.get("broker") ?? "", queue: query.get("queue") ?? "" });
    for (let empty = 0; empty < MOST_EMPTY_POLLS; ) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLIS));
      const answer = await fetch(`${banner.dataset.source}?${place}`).then((it) => it.json()).catch(() => ({}));
      if (own !== latest) return;
      const scan = answer.scans?.at(-1);
      banner.hidden = !scan;
      empty = scan ? 0 : empty + 1;
      if (!scan) continue;
      const [read, total] = [scan.read, scan.total].map((it) => it.toLocaleString("en"));
      find("span", banner).textContent = scan.total ? `Reading the queue: ${read} of ${total} messages.` : "Reading the queue.";
      Object.assign(find("progress", banner), { max: Math.max(scan.total, 1), value: scan.read });
    }
  };
  addEventListener("click", ({ target }) => {
    const link = target instanceof Element && target.closest("a");
    if (link instanceof HTMLAnchorElement) follow(new URL(link.href).searchParams);
  });
  addEventListener("submit", ({ target }) => {
    if (!(target instanceof HTMLFormElement)) return;
    follow(new URL(target.getAttribute("action") ?? "", location.href).searchParams);
  });
  addEventListener("pagehide", end);
  // Closing the connection makes the agent stop reading.
  find("button", banner).addEventListener("click", () => {
    window.stop();
    end();
  });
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
  link.setAttribute("href", `${find("#feed").dataset.flows}/${encodeURIComponent(flow.id)}`);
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
  const MOST_SILENT_MILLIS = 5000;
  const feed = document.getElementById("feed");
  if (!feed) return;
  const rows = find("tbody", feed);
  /** @param {string} text */
  const say = (text) => (find("#feed-status").textContent = text);
  /** @type {Record<string, any>[]} */
  const waiting = [];
  let dropped = 0;
  /** @param {string} greeting */
  const connect = (greeting) => {
    const socket = new WebSocket(location.origin.replace(/^http/, "ws") + feed.dataset.source);
    /** @type {ReturnType<typeof setTimeout> | undefined} */
    let silence;
    /** @param {string} cause */
    const retry = async (cause) => {
      clearTimeout(silence);
      socket.onclose = socket.onmessage = socket.onopen = null;
      socket.close();
      showStale(cause);
      say("Not connected.");
      const page = await fetch(location.href, { signal: AbortSignal.timeout(2000) }).catch(() => null);
      if (page?.status === 401) return showStale(SIGNED_OUT);
      const again = "Connected again. The flows of the time in between are not shown here, and if the agent was not running, it did not see them.";
      setTimeout(() => connect(again), 2000);
    };
    // The agent sends a heartbeat each second.
    const expectMore = () => {
      clearTimeout(silence);
      silence = setTimeout(() => retry("the agent does not answer."), MOST_SILENT_MILLIS);
    };
    expectMore();
    socket.onopen = () => {
      showStale("");
      say(greeting);
    };
    socket.onmessage = ({ data }) => {
      expectMore();
      const event = JSON.parse(data);
      if (event.type === "lagged") say("Connected, but some flows came too fast to show. Flows has them all.");
      if (!event.flow || waiting.push(event.flow) <= MOST_ROWS) return;
      waiting.shift();
      if (isPaused()) say(`The latest ${MOST_ROWS} flows of the pause are kept. Flows has the ${++dropped} before them.`);
    };
    socket.onclose = () => retry("the feed is closed, and is being tried again.");
  };
  connect("Connected. Flows show here as they are stored or change state.");
  setInterval(() => {
    if (isPaused()) return;
    dropped = 0;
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
  offerScanProgress();
  followFeed();
});
