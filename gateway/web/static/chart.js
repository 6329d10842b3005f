// Candles and volume. Plotly reads markup in its text, so it is given only numbers and times.

import { byId, count, decimalsFor, fillList, price } from "./text.js";

const MAX_CANDLES = 400;
const MIN_SLOTS = 40; // so that the first few candles are not drawn as slabs
const TIME_LABELS = 8;
const CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };

const chart = byId("chart");
let view = null;
let hovered = null;

/** Draws the last `span` of a day's `bars`, which are in order. */
export function showBars(bars, span, zone) {
  const shown = bars.slice(-span);
  const barsPerCandle = Math.ceil(shown.length / MAX_CANDLES);
  const candles = barsPerCandle > 1 ? joined(shown, barsPerCandle) : shown;
  const decimals = decimalsFor(candles.flatMap((candle) => [candle.open, candle.close]));
  const first = view === null;
  view = { candles, decimals, clock: clockFor(candles, zone) };
  Plotly.react(chart, traces(candles), layout(view), CONFIG);
  if (first) {
    chart.on("plotly_hover", (event) => { hovered = event.points[0].x; showCandle(); });
    chart.on("plotly_unhover", () => { hovered = null; showCandle(); });
  }
  showQuote(bars[0].open, bars.at(-1).close);
  showCandle();
  byId("caption").textContent = [
    `${bars.at(-1).date}: ${count(bars.length)} ${bars.length === 1 ? "bar" : "bars"}`,
    barsPerCandle > 1 && `${barsPerCandle} to a candle`,
    shown.some((bar) => bar.partial) && "▲ marks a bar that may lack ticks",
  ].filter(Boolean).join(" · ");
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

function layout({ candles, decimals, clock }) {
  const slots = Math.max(MIN_SLOTS, candles.length);
  const every = Math.ceil(slots / Math.max(2, Math.min(TIME_LABELS, Math.floor(chart.clientWidth / 110))));
  const labelled = candles.map((_, index) => index).filter((index) => index % every === 0);
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true };
  const last = candles.at(-1);
  const lastColour = colour(tone(last));
  const lastPrice = { xref: "paper", yref: "y", visible: last.close !== null };
  return {
    margin: { l: 4, r: 24 + 8 * price(last.close, decimals).length, t: 12, b: 28 },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false, dragmode: false,
    font: { color: colour("muted"), family: "system-ui, sans-serif", size: 12 },
    hovermode: "x", boxgap: 0.3, boxgroupgap: 0,
    xaxis: {
      ...axis, type: "linear", anchor: "y2", range: [-1, slots], rangeslider: { visible: false },
      tickvals: labelled, ticktext: labelled.map((index) => clock.format(candles[index].start)),
      showspikes: true, spikemode: "across", spikethickness: -1, spikecolor: colour("muted"), spikedash: "dot",
    },
    yaxis: { ...axis, side: "right", domain: [0.24, 1], tickformat: `,.${decimals}f`, ticklabelstandoff: 6 },
    yaxis2: { ...axis, side: "right", domain: [0, 0.19], nticks: 3, rangemode: "tozero", ticklabelstandoff: 6 },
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
