// Asks the gateway for its status and for one symbol's bars, over and over. Polling needs no repair after a break.

import { showBars, zoomOut } from "./chart.js";
import { showHealth } from "./health.js";
import { SymbolSearch } from "./search.js";
import { byId, element } from "./text.js";

const STATUS_EVERY_MS = 1000;
const BARS_EVERY_MS = 400;
// Reading the lake is dear, so it is done only after a break in the bars: at once, then as the lake catches up.
const HISTORY_AFTER_MS = [0, 3000, 15000, 90000];
const HISTORY_RETRY_MS = 5000;
const HISTORY_TIMEOUT_MS = 120000;
const TIMEOUT_MS = 10000;

const asked = new URLSearchParams(location.search);
const search = new SymbolSearch({
  onOpen: () => loadSymbols(watched).catch(() => {}), // the banner already says why
  onChoose: (sym) => watch(watched.table, sym),
});
let watched = null; // the table and symbol shown, and their bars; replaced whole, so that a late reply lands nowhere
let status = null; // null while the gateway does not answer

class Refused extends Error {}

async function get(path, query = {}, timeoutMs = TIMEOUT_MS) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    // A header's characters are bytes, so the token goes as its UTF-8.
    headers: token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {},
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.ok) return response.json();
  throw Object.assign(new Refused(await response.text()), { code: response.status });
}

function watch(table, sym) {
  watched = { table, sym, bars: new Map(), historyDue: [], loading: false, loaded: false, problem: "" };
  if (table && sym !== null) history.replaceState(null, "", `?${new URLSearchParams({ table, sym })}`);
  document.title = sym ? `${sym} · tickgate` : "tickgate";
  byId("symbol").textContent = sym;
  zoomOut();
  planHistory(watched);
  if (status) refreshBars();
}

async function refreshStatus() {
  try {
    const latest = await get("status");
    if (!status) planHistory(watched);
    status = latest;
    byId("unlock").hidden = true;
    showHealth(status);
    showTables(Object.keys(status.tables).filter((name) => status.tables[name].kind === "bars"));
    showBanner(status.problems.length ? `Not ready: ${status.problems.join("; ")}.` : "");
  } catch (error) {
    status = null;
    byId("unlock").hidden = error.code !== 401;
    byId("notice").textContent = "No connection.";
    if (error.code === 401) showBanner(sessionStorage.getItem("token") ? "That token is wrong." : "");
    else if (error.code === 403) showBanner(`Refused: ${error.message}.`);
    else showBanner("Disconnected from the gateway. Trying again…");
  }
  document.body.classList.toggle("stale", !status);
}

function showBanner(text) {
  if (byId("banner").textContent === text) return;
  Object.assign(byId("banner"), { textContent: text, hidden: !text });
  dispatchEvent(new Event("resize")); // the chart's room has changed
}

function showTables(names) {
  const select = byId("table");
  if (String(names) === String([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...names.map((name) => element("option", name)));
  select.hidden = !names.length;
  if (names.length && !names.includes(watched.table)) watch(names[0], watched.sym);
  select.value = watched.table;
}

async function loadSymbols({ table }) {
  const symbols = await get("symbols", { table });
  if (table === watched.table) search.setSymbols(symbols);
  return symbols;
}

async function refreshBars() {
  const own = watched;
  if (!status) return;
  try {
    if (!byId("table").hidden && own.sym === null) {
      const [busiest] = await loadSymbols(own);
      own.problem = "";
      if (busiest && own === watched) return watch(own.table, busiest.sym);
    } else if (!byId("table").hidden) {
      const recent = await get("bars", { table: own.table, sym: own.sym, recent: true });
      if (recent.length && !own.bars.has(keyOf(recent[0]))) planHistory(own);
      merge(own.bars, recent);
      if (Date.now() >= own.historyDue[0]) loadHistory(own); // not awaited: a slow lake must not stop the open bar
    }
  } catch (error) {
    if (error instanceof Refused) Object.assign(own, { problem: error.message, historyDue: [0] });
  }
  if (status) draw();
}

function planHistory(own) {
  own.historyDue = HISTORY_AFTER_MS.map((ms) => Date.now() + ms);
}

async function loadHistory(own) {
  if (own.loading) return;
  own.loading = true;
  own.historyDue = own.historyDue.filter((due) => due > Date.now());
  try {
    merge(own.bars, await get("bars", { table: own.table, sym: own.sym }, HISTORY_TIMEOUT_MS));
    Object.assign(own, { loaded: true, problem: "" });
  } catch {
    own.historyDue = [Date.now() + HISTORY_RETRY_MS];
    own.problem = "earlier bars cannot be read just now";
  }
  own.loading = false;
}

const keyOf = (bar) => `${bar.date} ${bar.bar ?? bar.start}`;

/** Replies can pass each other, but a later version of a bar never has fewer trades. */
function merge(bars, arrived) {
  for (const bar of arrived) if (!(bars.get(keyOf(bar))?.trades > bar.trades)) bars.set(keyOf(bar), bar);
}

function newestDay(bars) {
  const dates = [...new Set([...bars.values()].map((bar) => bar.date))].sort();
  const date = dates.at(-1);
  // The date before stays a while, since the gateway's recent bars reach back into it.
  if (dates.length > 2) for (const [key, bar] of bars) if (bar.date === dates[0]) bars.delete(key);
  return [...bars.values()].filter((bar) => bar.date === date).sort((a, b) => (a.bar ?? a.start) - (b.bar ?? b.start));
}

function draw() {
  const bars = newestDay(watched.bars);
  byId("quote").hidden = !bars.length;
  byId("notice").hidden = bars.length > 0;
  if (!bars.length) {
    byId("notice").textContent = whyEmpty();
    byId("caption").textContent = "";
    return;
  }
  showBars(bars, Number(byId("span").value), byId("zone").value);
  if (watched.problem) byId("caption").append(element("span", ` · ${watched.problem}`, "warn"));
}

function whyEmpty() {
  if (!Object.keys(status.tables).length) return `No tables yet: the feed is ${status.feed_state}.`;
  if (byId("table").hidden) return "This gateway makes no bars. Start it with --bars 1m, or add a [bars] section.";
  if (watched.problem) return `No bars to show: ${watched.problem}.`;
  if (watched.sym === null) return `Waiting for the first tick of ${watched.table}…`;
  return watched.loaded ? `${watched.table} has no bars for ${watched.sym} today.` : "Loading…";
}

/** A hidden tab asks for nothing, and a slow reply or a slow drawing lengthens the pause. */
async function repeat(work, everyMs) {
  const started = performance.now();
  try {
    if (!document.hidden) await work();
  } finally {
    setTimeout(repeat, Math.max(everyMs, Math.min(2000, performance.now() - started)), work, everyMs);
  }
}

byId("table").addEventListener("change", (event) => watch(event.target.value, watched.sym));
byId("span").addEventListener("change", zoomOut);
for (const id of ["span", "zone"]) byId(id).addEventListener("change", () => status && draw());
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
});
const zones = [Intl.DateTimeFormat().resolvedOptions().timeZone, "UTC", "America/New_York", "America/Chicago",
  "Europe/London", "Europe/Berlin", "Asia/Kolkata", "Asia/Shanghai", "Asia/Tokyo", "Australia/Sydney"];
byId("zone").replaceChildren(...[...new Set(zones)].map((zone) => element("option", zone)));

watch(asked.get("table"), asked.get("sym"));
await repeat(refreshStatus, STATUS_EVERY_MS);
repeat(refreshBars, BARS_EVERY_MS);
