// Numbers and names as text. Whatever the feed names goes in by textContent, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** Fills a <dl> from [name, value, class] rows. */
export function fillList(list, rows) {
  list.replaceChildren(...rows.flatMap(([name, value, tone]) => [element("dt", name), element("dd", value, tone)]));
  return list;
}

export const count = (number) => number?.toLocaleString("en-US", { maximumSignificantDigits: 12 }) ?? "–";

/** The decimals that show all these prices: as they are quoted, or to about seven digits. */
export function decimalsFor(prices) {
  const known = prices.filter((value) => value !== null);
  const largest = Math.max(1e-12, ...known.map(Math.abs));
  const most = Math.max(2, 6 - Math.floor(Math.log10(largest)));
  let decimals = 2;
  const isRounded = (value) => Math.abs(value - value.toFixed(decimals)) > largest * 1e-7;
  while (decimals < most && known.some(isRounded)) decimals += 1;
  return decimals;
}

export function price(value, decimals = decimalsFor([value])) {
  return value?.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals }) ?? "–";
}

export function duration(seconds) {
  const size = Math.abs(seconds);
  if (size < 1) return `${Math.round(seconds * 1000)} ms`;
  const [unitSeconds, unit] = [[86400, "days"], [3600, "h"], [60, "min"], [1, "s"]].find(([each]) => size >= each);
  return `${(seconds / unitSeconds).toFixed(1)} ${unit}`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${+(size / 1000 ** power).toFixed(1)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
