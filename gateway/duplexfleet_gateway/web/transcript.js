// A conversation as it is shown: one bubble for each item.

import { element, inLog } from "./dom.js";

export class Transcript {
  #log;

  constructor(log) {
    this.#log = log;
    log.replaceChildren();
  }

  /** A bubble with no text yet holds its place, since recognition may end after the answer begins. */
  add(id, speaker, text = "") {
    inLog(this.#log, () => (this.#find(id) ?? this.#begin(id, speaker)).append(text));
  }

  /** The final words. With none, the bubble goes. */
  settle(id, text) {
    if (text.trim()) inLog(this.#log, () => this.#find(id)?.replaceChildren(text));
    else this.remove(id);
  }

  markCut(id) {
    this.#find(id)?.classList.add("cut");
  }

  remove(id) {
    this.#find(id)?.remove();
  }

  #begin(id, speaker) {
    const bubble = element("p", { className: `bubble ${speaker}` });
    bubble.dataset.item = id;
    bubble.dataset.speaker = speaker === "you" ? "You:" : "Model:";
    return this.#log.appendChild(bubble);
  }

  #find(id) {
    return [...this.#log.children].findLast((bubble) => bubble.dataset.item === id);
  }
}
