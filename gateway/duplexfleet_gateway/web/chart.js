// Milliseconds over the last few minutes, on a logarithmic scale, with a colour for each series.

import { element, reconcile, setText } from "./dom.js";

const SPAN_MS = 180_000;
const COLOURS = 6;
const [MIN_MS, MAX_MS] = [10, 10_000]; // As the page's axis says.

const colours = new Map(); // Shared, so that a series looks the same in every chart.

export class Chart {
  #figure;
  #points = new Map();

  constructor(figure) {
    this.#figure = figure;
  }

  /** A point that is added twice counts once. */
  add(series, atMs, ms) {
    this.#points.set(`${series} ${atMs}`, { series, atMs, ms });
    if (!colours.has(series)) colours.set(series, colours.size % COLOURS);
  }

  draw(nowMs) {
    for (const [key, { atMs }] of this.#points)
      if (atMs < nowMs - SPAN_MS) this.#points.delete(key);
    const points = [...this.#points.values()].sort((a, b) => a.atMs - b.atMs);
    const dots = points.map(({ series, atMs, ms }) => {
      const dot = document.createElementNS("http://www.w3.org/2000/svg", "circle");
      dot.setAttribute("cx", `${Math.min(100 - (100 * (nowMs - atMs)) / SPAN_MS, 100)}%`);
      dot.setAttribute("cy", `${100 - 100 * height(ms)}%`);
      dot.setAttribute("r", 3);
      dot.classList.add(`series-${colours.get(series)}`);
      return dot;
    });
    this.#figure.querySelector("svg").replaceChildren(...dots);
    const latest = new Map(points.map(({ series, ms }) => [series, ms]));
    reconcile(
      this.#figure.querySelector(".legend"),
      [...latest.keys()].sort().map((id) => ({ id })),
      ({ id }) => element("li", { className: `series-${colours.get(id)}` }),
      (entry, { id }) => setText(entry, `${id} ${Math.round(latest.get(id))} ms`),
    );
  }
}

function height(ms) {
  return Math.log(Math.min(Math.max(ms, MIN_MS), MAX_MS) / MIN_MS) / Math.log(MAX_MS / MIN_MS);
}
