// Asks the gateway for its status and for one symbol's bars, over and over. Polling needs no repair after a break.

import { showBars, zoomOut } from "./chart.js";
import { showHealth } from "./health.js";
import { SymbolSearch } from "./search.js";
import { byId, element } from "./text.js";

const STATUS_EVERY_MS = 1000;
const BARS_EVERY_MS = 400;
const HISTORY_EVERY_MS = 60000; // also picks up bars that sealing has put right
const HISTORY_RETRY_MS = 5000;
const TIMEOUT_MS = 10000;

const asked = new URLSearchParams(location.search);
const search = new SymbolSearch({
  onOpen: () => loadSymbols(watched).catch(() => {}), // the banner already says why
  onChoose: (sym) => watch(watched.table, sym),
});
let watched = null; // the table and symbol shown, and their bars; replaced whole, so that a late reply lands nowhere
let status = null; // null while the gateway does not answer

class Refused extends Error {}

async function get(path, query = {}) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    // A header's characters are bytes, so the token goes as its UTF-8.
    headers: token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response.json();
  throw Object.assign(new Refused(await response.text()), { code: response.status });
}

function watch(table, sym) {
  watched = { table, sym, bars: new Map(), historyDue: 0, loaded: false, problem: "" };
  if (table && sym !== null) history.replaceState(null, "", `?${new URLSearchParams({ table, sym })}`);
  document.title = sym ? `${sym} · tickgate` : "tickgate";
  byId("symbol").textContent = sym;
  zoomOut();
  if (status) refreshBars();
}

async function refreshStatus() {
  try {
    const latest = await get("status");
    if (!status) watched.historyDue = 0;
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
      if (busiest && own === watched) return watch(own.table, busiest.sym);
    } else if (!byId("table").hidden) {
      if (Date.now() >= own.historyDue) loadHistory(own); // not awaited: a slow lake must not stop the open bar
      merge(own.bars, await get("bars", { table: own.table, sym: own.sym, recent: true }));
    }
  } catch (error) {
    if (error instanceof Refused) own.problem = error.message;
  }
  if (status) draw();
}

async function loadHistory(own) {
  own.historyDue = Date.now() + HISTORY_EVERY_MS;
  try {
    merge(own.bars, await get("bars", { table: own.table, sym: own.sym }));
    Object.assign(own, { loaded: true, problem: "" });
  } catch {
    Object.assign(own, { historyDue: Date.now() + HISTORY_RETRY_MS, problem: "earlier bars cannot be read just now" });
  }
}

/** Replies can pass each other, but a later version of a bar never has fewer trades. */
function merge(bars, arrived) {
  for (const bar of arrived) {
    const key = `${bar.date} ${bar.bar ?? bar.start}`;
    if (!(bars.get(key)?.trades > bar.trades)) bars.set(key, bar);
  }
}

function newestDay(bars) {
  const date = [...bars.values()].reduce((newest, bar) => (bar.date > newest ? bar.date : newest), "");
  for (const [key, bar] of bars) if (bar.date !== date) bars.delete(key);
  return [...bars.values()].sort((a, b) => (a.bar ?? a.start) - (b.bar ?? b.start));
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
    if (document.hidden) watched.historyDue = 0;
    else await work();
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
