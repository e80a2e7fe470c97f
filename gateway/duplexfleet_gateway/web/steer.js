// Steer: a video is generated while it plays, and prompt and camera change it as it goes.

import { fromTemplate, inLog, onTyped, partsOf, setText } from "./dom.js";
import { followJoystick } from "./joystick.js";
import { canPlay, startPlayer } from "./player.js";
import { Studio, ownSessions } from "./studio.js";

const FIRST_PROMPT = "a blue lake under a clear sky";
const PING_MS = 15_000; // A slow model may take longer over a chunk than the server waits in silence.
const MAX_LAG_CHUNKS = 3.5;

const root = document.querySelector("[data-view=steer]");
const studio = new Studio(root, ["video"]);
const { parts } = studio;

export const offer = (models) => studio.offer(models);

parts.start.addEventListener("click", () => {
  if (studio.isLive) return studio.stop();
  generate(studio.field.value.trim() || FIRST_PROMPT);
  studio.field.value = "";
});
onTyped(parts.typed, (prompt) => (studio.isLive ? studio.type(prompt) : generate(prompt)));

async function generate(prompt) {
  if (!canPlay) return studio.say("This browser cannot play H.264 through MediaSource.");
  const model = studio.model.id;
  const signal = studio.begin();
  const session = await studio.connect(signal, "/v1/realtime/video", {});
  if (!session) return;
  const interactions = new Interactions(parts.log);
  const timer = setInterval(() => session.send({ type: "session.ping" }), PING_MS);
  signal.addEventListener("abort", () => {
    clearInterval(timer);
    interactions.end();
  });
  session.send({ type: "session.start", model, prompt });
  setText(parts.prompt, prompt);

  session
    .on("video.start", ({ request_id, config }) => {
      ownSessions.add(request_id);
      const maxLagS = (MAX_LAG_CHUNKS * config.chunk_frames) / config.fps;
      session.on("binary", startPlayer(parts.video, maxLagS, signal));
      const steer = (event, words) => {
        const event_id = interactions.add(event.prompt ? "prompt" : "camera", words);
        session.send({ type: "session.interaction", interaction: { event_id, event } });
        if (event.prompt) setText(parts.prompt, event.prompt);
      };
      studio.takeTyping((text) => steer({ prompt: text }, text));
      parts.keys.hidden = !config.modalities.includes("camera");
      if (parts.keys.hidden) return;
      const move = (data, words) =>
        steer({ multi_modal_data: { camera: { mode: "velocity", data } } }, words);
      followJoystick(parts.stage, move, signal);
      if (document.activeElement === parts.start) parts.stage.focus();
    })
    .on("session.interaction.queued", ({ event_id }) => interactions.mark(event_id, "queued"))
    .on("session.done", () =>
      studio.say("The video has reached the longest that this fleet makes."),
    )
    .on("error", ({ event_id }) => interactions.mark(event_id, "refused"))
    .on("video.chunk_metadata", (chunk) => {
      for (const id of chunk.started_event_ids ?? []) interactions.start(id);
      for (const id of chunk.completed_event_ids ?? []) interactions.mark(id, "completed");
    });
}

class Interactions {
  #log;
  #count = 0;

  constructor(log) {
    this.#log = log;
    log.replaceChildren();
  }

  add(modality, words) {
    const [id, entry] = [`event-${++this.#count}`, fromTemplate("interaction")];
    Object.assign(entry.dataset, { id, modality });
    setText(partsOf(entry).modality, modality);
    setText(partsOf(entry).words, words);
    inLog(this.#log, () => this.#log.append(entry));
    this.mark(id, "sent");
    return id;
  }

  start(id) {
    const entry = this.mark(id, "active");
    if (entry?.dataset.modality !== "prompt") return;
    // The last prompt wins, and the server says no more of those that it overtook.
    for (let old = entry.previousElementSibling; old; old = old.previousElementSibling) {
      const { id, modality, progress } = old.dataset;
      if (modality === "prompt" && ["queued", "active"].includes(progress))
        this.mark(id, "replaced");
    }
  }

  end() {
    for (const { dataset } of this.#log.children) {
      if (["sent", "queued", "active"].includes(dataset.progress)) this.mark(dataset.id, "ended");
    }
  }

  mark(id, progress) {
    const entry = [...this.#log.children].findLast((child) => child.dataset.id === id);
    if (entry) setText(partsOf(entry).progress, (entry.dataset.progress = progress));
    return entry;
  }
}
