// A view's settings: its model, and any voice, instructions and transport. They outlast a reload.

import { element, reconcile, setText } from "./dom.js";

const NOT_FOR_CALLS = ["speak", "transcribe"];

/**
 * Owns the settings' controls. A stored choice that the fleet does not serve now is kept, and is
 * shown again when it does.
 */
export class Settings {
  #root;
  #parts;
  #kinds;
  #models = [];
  #chosen = {}; // Storage is read only once, since other tabs write to it too.

  constructor(root, parts, kinds) {
    [this.#root, this.#parts, this.#kinds] = [root, parts, kinds];
    for (const name of ["model", "voice", "instructions", "transport"]) {
      const storedAs = `duplexfleet.${root.dataset.view}.${name}`;
      this.#chosen[name] = localStorage.getItem(storedAs);
      parts[name]?.addEventListener("input", () => {
        this.#chosen[name] = parts[name].value;
        localStorage.setItem(storedAs, parts[name].value);
        this.#describe();
      });
    }
    if (parts.instructions) parts.instructions.value = this.#chosen.instructions ?? "";
    if (parts.transport && this.#chosen.transport) parts.transport.value = this.#chosen.transport;
  }

  /** A kind with no worker stands for its model: a pool may scale from zero. */
  get model() {
    const [kind] = this.#kinds;
    return this.#models.find(({ id }) => id === this.#parts.model.value) ?? { id: kind, kind };
  }

  /** List what `/v1/models` has for this view. */
  offer(served) {
    const kinds = this.#kinds;
    const present = kinds.flatMap((kind) =>
      served.filter((model) => model.kind === kind && !NOT_FOR_CALLS.includes(model.id)),
    );
    const absent = kinds.filter((kind) => !present.some((model) => model.kind === kind));
    this.#models = [...present, ...absent.map((kind) => ({ id: kind, kind, workers: 0 }))];
    this.#list("model", this.#models, ({ id, kind, workers }) =>
      workers ? `${id} (${kind})` : `${kind} (no worker)`,
    );
    this.#describe();
  }

  #describe() {
    const { kind, workers, description = "", voices = [] } = this.model;
    const parts = this.#parts;
    this.#root.dataset.kind = kind;
    setText(parts.description, description);
    parts.absent.hidden = workers > 0;
    setText(
      parts.commands,
      `duplexfleet up ${kind}\nduplexfleet worker ${kind} --redis-url URL   # to join a running fleet`,
    );
    const choices = ["", ...voices].map((id) => ({ id }));
    if (parts.voice) this.#list("voice", choices, ({ id }) => id || "The worker's default");
  }

  /** The stored choice is selected if it is among `choices`, and otherwise the first. */
  #list(name, choices, labelOf) {
    const select = this.#parts[name];
    const make = ({ id }) => element("option", { value: id });
    reconcile(select, choices, make, (option, choice) => setText(option, labelOf(choice)));
    const stored = this.#chosen[name]; // It is a kind, if that had no worker when it was chosen.
    const { id } = choices.find(({ id, kind }) => [id, kind].includes(stored)) ?? choices[0];
    if (select.value !== id) select.value = id;
  }
}
