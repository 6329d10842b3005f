// The symbol box. All symbols are searched, but only the best few are drawn.

import { byId, count, element, price } from "./text.js";

const MATCHES_SHOWN = 50;

export class SymbolSearch {
  #symbols = [];
  #matches = [];
  #active = 0;
  #input = byId("search");

  constructor({ onOpen, onChoose }) {
    this.onChoose = onChoose;
    this.#input.addEventListener("focus", () => { this.#toggle(true); onOpen(); });
    this.#input.addEventListener("blur", () => this.#toggle(false));
    this.#input.addEventListener("input", () => { this.#active = 0; this.#draw(); });
    this.#input.addEventListener("keydown", (event) => this.#onKey(event));
    byId("dropdown").addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      this.#input.focus();
    });
  }

  /** Takes {sym, close} rows, busiest first. */
  setSymbols(symbols) {
    this.#symbols = symbols;
    this.#draw();
  }

  #toggle(open) {
    byId("dropdown").hidden = !open;
    this.#input.ariaExpanded = String(open);
    this.#input.value = "";
    this.#active = 0;
    this.#draw();
  }

  #onKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      this.#active = Math.max(0, Math.min(this.#matches.length - 1, this.#active + step));
      this.#draw();
    } else if (event.key === "Enter" && this.#matches.length) {
      this.#choose(this.#matches[Math.min(this.#active, this.#matches.length - 1)].sym);
    } else if (event.key === "Escape") {
      this.#input.blur();
    }
  }

  #choose(sym) {
    this.#input.blur();
    this.onChoose(sym);
  }

  #draw() {
    const typed = this.#input.value.trim();
    const found = ranked(this.#symbols, typed);
    this.#matches = found.slice(0, MATCHES_SHOWN);
    // A symbol that has not traded lately is not listed, yet may have bars earlier in the day.
    if (typed && found[0]?.sym !== typed) this.#matches.push({ sym: typed, unlisted: true });
    const items = this.#matches.map(({ sym, close, unlisted }, index) => {
      const item = Object.assign(element("li"), { id: `match-${index}`, role: "option" });
      item.ariaSelected = String(index === this.#active);
      item.append(element("b", sym), element("span", unlisted ? "as typed" : price(close)));
      item.addEventListener("click", () => this.#choose(sym));
      return item;
    });
    byId("matches").replaceChildren(...items);
    items[this.#active]?.scrollIntoView({ block: "nearest" });
    this.#input.setAttribute("aria-activedescendant", items[this.#active]?.id ?? "");
    const all = `${count(this.#symbols.length)} recently traded`;
    byId("match-count").textContent = typed ? `${count(found.length)} of ${all}` : `${all}, busiest first`;
  }
}

/** The exact name, then those that start so, then those that hold it. */
function ranked(symbols, typed) {
  const wanted = typed.toLowerCase();
  const ranks = [[], [], [], []];
  for (const symbol of symbols) {
    const name = symbol.sym.toLowerCase();
    const rank = [symbol.sym === typed, name === wanted, name.startsWith(wanted), name.includes(wanted)].indexOf(true);
    ranks[rank]?.push(symbol);
  }
  return ranks.flat();
}
