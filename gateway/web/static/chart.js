// Candles and volume. Plotly reads markup in its text, so it is given only numbers and times.

import { byId, count, decimalsFor, fillList, price } from "./text.js";

const MAX_CANDLES = 400;
const MIN_SLOTS = 40; // so that the first few candles are not drawn as slabs
const LABEL_PIXELS = 110;
const ROUND_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400];
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false, showAxisDragHandles: false };

const chart = byId("chart");
let view = null;
let hovered = null;
let zoomed = null; // the slice of the day's bars that the user has dragged across
let dragging = false;

chart.addEventListener("pointerdown", () => { dragging = true; });
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => { dragging = false; });

export function zoomOut() {
  zoomed = null;
}

/** Draws the last `span` of a day's `bars`, which are in order. */
export function showBars(bars, span, zone) {
  if (dragging) return;
  if (zoomed?.[0] >= bars.length) zoomOut();
  const [from, to] = zoomed ?? [Math.max(0, bars.length - span), bars.length];
  const shown = bars.slice(from, to);
  const barsPerCandle = Math.ceil(shown.length / MAX_CANDLES);
  const candles = barsPerCandle > 1 ? joined(shown, barsPerCandle) : shown;
  const decimals = decimalsFor(candles.flatMap((candle) => [candle.open, candle.close]));
  const first = view === null;
  const redraw = () => showBars(bars, span, zone);
  view = { candles, decimals, from, barsPerCandle, redraw, clock: clockFor(candles, zone) };
  Plotly.react(chart, traces(candles), layout(view), CONFIG);
  if (first) listen();
  showQuote(bars[0].open, bars.at(-1).close);
  showCandle();
  byId("caption").textContent = [
    `${bars.at(-1).date}: ${count(bars.length)} ${bars.length === 1 ? "bar" : "bars"}`,
    barsPerCandle > 1 && `${barsPerCandle} to a candle`,
    shown.some((bar) => bar.partial) && "▲ marks a bar that may lack ticks",
    zoomed ? "double-click to zoom out" : "drag to zoom",
  ].filter(Boolean).join(" · ");
}

function listen() {
  chart.on("plotly_hover", (event) => { hovered = event.points[0].x; showCandle(); });
  chart.on("plotly_unhover", () => { hovered = null; showCandle(); });
  chart.on("plotly_doubleclick", () => { zoomOut(); view.redraw(); });
  // Zooming chooses bars rather than scaling the picture, so that joined candles come apart and the prices refit.
  chart.on("plotly_relayout", ({ "xaxis.range[0]": left, "xaxis.range[1]": right }) => {
    if (left === undefined) return;
    const places = [Math.max(0, Math.ceil(left)), Math.min(view.candles.length, Math.floor(right) + 1)];
    if (places[0] < places[1]) zoomed = places.map((place) => view.from + place * view.barsPerCandle);
    view.redraw();
  });
}

function joined(bars, size) {
  return Array.from({ length: Math.ceil(bars.length / size) }, (_, index) => {
    const run = bars.slice(index * size, (index + 1) * size);
    const total = (name) => run.reduce((sum, bar) => sum + bar[name], 0);
    return {
      ...run.at(-1),
      start: run[0].start,
      open: run[0].open,
      high: Math.max(...run.map((bar) => bar.high ?? -Infinity)),
      low: Math.min(...run.map((bar) => bar.low ?? Infinity)),
      volume: total("volume"),
      trades: total("trades"),
      partial: run.some((bar) => bar.partial),
      vwap: null,
    };
  });
}

function clockFor(candles, timeZone) {
  const parts = { hour: "2-digit", minute: "2-digit" };
  if (candles.some(({ start }) => start % 60000)) parts.second = "2-digit";
  if (candles.some(({ start }) => start % 1000)) parts.fractionalSecondDigits = 3;
  return new Intl.DateTimeFormat("en-GB", { ...parts, timeZone });
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const tone = ({ open, close }) => (close >= open ? "good" : "bad");

// Candles stand at 0, 1, 2 and so on: lunch breaks leave no hole, and bars by activity are evenly spaced.
function traces(candles) {
  const column = (name) => candles.map((candle) => candle[name]);
  const x = candles.map((_, index) => index);
  const colours = { good: colour("good"), bad: colour("bad") };
  const look = (name) => ({ line: { color: colours[name], width: 1 }, fillcolor: colours[name] });
  const partial = x.filter((index) => candles[index].partial);
  return [
    {
      type: "candlestick", x, open: column("open"), high: column("high"), low: column("low"), close: column("close"),
      increasing: look("good"), decreasing: look("bad"), hoverinfo: "none",
    },
    {
      type: "bar", x, y: column("volume"), yaxis: "y2", hoverinfo: "none", width: 0.7,
      marker: { color: candles.map((candle) => colours[tone(candle)]), opacity: 0.45, line: { width: 0 } },
    },
    {
      type: "scatter", mode: "markers", x: partial, y: partial.map(() => 0), yaxis: "y2", hoverinfo: "skip",
      cliponaxis: false, marker: { symbol: "triangle-up", size: 9, color: colour("warn") },
    },
  ];
}

/** The candles that begin a round time, at least `apart` places from each other. */
function labelledPlaces(candles, apart) {
  const steps = candles.slice(1).map((candle, index) => candle.start - candles[index].start).sort((a, b) => a - b);
  const usualMs = steps[steps.length >> 1] ?? 0;
  const roundMs = 1000 * (ROUND_SECONDS.find((seconds) => seconds * 1000 >= usualMs * apart) ?? 86400);
  const period = (index) => Math.floor(candles[index].start / roundMs);
  const places = [];
  for (let index = 1; index < candles.length; index += 1) {
    if (period(index) > period(index - 1) && !(index - places.at(-1) < 0.7 * apart)) places.push(index);
  }
  return places.length ? places : [0];
}

function layout({ candles, decimals, clock }) {
  const slots = zoomed ? candles.length : Math.max(MIN_SLOTS, candles.length);
  const labelled = labelledPlaces(candles, (slots * LABEL_PIXELS) / chart.clientWidth);
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true };
  const last = candles.at(-1);
  const lastColour = colour(tone(last));
  const lastPrice = { xref: "paper", yref: "y", visible: last.close !== null };
  return {
    margin: { l: 4, r: 24 + 8 * price(last.close, decimals).length, t: 12, b: 28 },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false, dragmode: "zoom",
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 12 },
    hovermode: "x", boxgap: 0.3, boxgroupgap: 0,
    xaxis: {
      ...axis, type: "linear", anchor: "y2", range: [-1, slots], fixedrange: false, rangeslider: { visible: false },
      ticklabelstandoff: 6, ticklabeloverflow: "hide past div",
      tickvals: labelled, ticktext: labelled.map((index) => clock.format(candles[index].start)),
      showspikes: true, spikemode: "across", spikethickness: -1, spikecolor: colour("muted"), spikedash: "dot",
    },
    yaxis: { ...axis, side: "right", domain: [0.24, 1], tickformat: `,.${decimals}f`, ticklabelstandoff: 6 },
    yaxis2: { ...axis, side: "right", domain: [0, 0.19], nticks: 3, tickformat: "~s", rangemode: "tozero", ticklabelstandoff: 6 },
    shapes: [{
      ...lastPrice, type: "line", x0: 0, x1: 1, y0: last.close, y1: last.close,
      line: { color: lastColour, width: 1, dash: "dot" },
    }],
    annotations: [{
      ...lastPrice, x: 1, y: last.close, xanchor: "left", showarrow: false, text: price(last.close, decimals),
      bgcolor: lastColour, borderpad: 3, font: { color: colour("page") },
    }],
  };
}

function showQuote(open, close) {
  byId("price").textContent = price(close, view.decimals);
  const sign = close >= open ? "+" : "−";
  const change = Math.abs(close - open);
  const percent = open > 0 ? ` (${sign}${((100 * change) / open).toFixed(2)}%)` : "";
  const textContent = open === null || close === null ? "" : sign + price(change, view.decimals) + percent;
  Object.assign(byId("change"), { textContent, className: tone({ open, close }) });
}

/** The candle under the pointer, or else the newest. */
function showCandle() {
  const candle = view.candles[hovered] ?? view.candles.at(-1);
  const prices = Object.entries({ O: candle.open, H: candle.high, L: candle.low, C: candle.close });
  fillList(byId("bar"), [
    [candle.final === false ? "Open bar" : "Bar", view.clock.format(candle.start)],
    ...prices.map(([name, value]) => [name, price(value, view.decimals), tone(candle)]),
    ...(candle.vwap === null ? [] : [["VWAP", price(candle.vwap, view.decimals)]]),
    ["Volume", count(candle.volume)],
    ["Trades", count(candle.trades)],
  ]);
}
