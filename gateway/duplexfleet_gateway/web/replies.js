// Plays a voice model's replies, and ends each one's bubble where its speech ended.

import { fromBase64 } from "./client.js";
import { SpokenReply } from "./spoken.js";

export const MOVED = "cut off by a move";
export const NOTES = { incomplete: "reached its length limit", failed: "the reply failed" };

/**
 * Owns the replies that are still being made or played. The page gives the model no tools, so a
 * response has at most one item. `onAudio` is called for each piece that is going to be played.
 */
export class Replies {
  #session;
  #speaker;
  #transcript;
  #onAudio;
  #unfinished = new Map(); // By response id.

  constructor(session, speaker, transcript, onAudio) {
    [this.#session, this.#speaker] = [session, speaker];
    [this.#transcript, this.#onAudio] = [transcript, onAudio];
    session
      .on("response.created", ({ response }) => this.#begin(response.id))
      .on("response.output_item.added", ({ response_id, item }) => {
        this.#unfinished.get(response_id).itemId = item.id;
      })
      .on("response.output_audio_transcript.delta", (event) => this.#addText(event))
      .on("response.output_audio.delta", (event) => this.#addAudio(event))
      .on("response.done", ({ response }) => this.#end(response));
  }

  /** Fall silent now. Only the page knows how much was heard, so it tells the model. */
  cut(why) {
    const nowMs = this.#speaker.nowMs;
    for (const reply of this.#unfinished.values()) {
      if (reply.cutMs !== null || reply.spoken.isHeard(nowMs)) continue;
      reply.cutMs = reply.spoken.playedMs(nowMs);
      // A reply that has failed keeps its mark if all that there was of it has been played.
      if (reply.isDone && reply.cutMs >= reply.spoken.lengthMs) continue;
      this.#transcript.cut(reply.id, reply.spoken.wordsWithin(reply.cutMs), why);
      if (reply.isDone) this.#truncate(reply);
    }
    this.#speaker.silence();
  }

  #begin(id) {
    const nowMs = this.#speaker.nowMs;
    for (const [oldId, { isDone, cutMs, spoken }] of this.#unfinished) {
      const isOver = cutMs !== null || spoken.playedMs(nowMs) >= spoken.lengthMs;
      if (isDone && isOver) this.#unfinished.delete(oldId);
    }
    const spoken = new SpokenReply();
    this.#unfinished.set(id, { id, spoken, itemId: null, isDone: false, cutMs: null });
  }

  #addText({ response_id, delta }) {
    const { spoken, cutMs } = this.#unfinished.get(response_id);
    if (cutMs !== null) return;
    spoken.text += delta;
    this.#transcript.add(response_id, "them", delta);
  }

  #addAudio({ response_id, delta }) {
    const { spoken, cutMs } = this.#unfinished.get(response_id);
    if (cutMs !== null) return;
    const lengthMs = this.#speaker.play(new Int16Array(fromBase64(delta)));
    spoken.addAudio(lengthMs, this.#speaker.nowMs + this.#speaker.backlogMs);
    this.#onAudio();
  }

  #end({ id, status }) {
    const reply = this.#unfinished.get(id);
    const { spoken } = reply;
    // Our own cancel, and the model's at the caller's speech, come after `cut`. Any other is a
    // move, after which the reply is made again and the model has no record of this one.
    if (status === "cancelled" && reply.cutMs === null) {
      reply.itemId = null;
      this.cut(MOVED);
    }
    reply.isDone = true;
    if (reply.cutMs !== null) return this.#truncate(reply);
    spoken.isWhole = status !== "failed";
    if (status === "failed") {
      this.#transcript.settle(id, spoken.wordsWithin(spoken.lengthMs));
      this.#transcript.add(id, "them");
    }
    if (status in NOTES) this.#transcript.note(id, NOTES[status]);
  }

  #truncate({ itemId, cutMs }) {
    if (!itemId) return;
    const position = { item_id: itemId, content_index: 0, audio_end_ms: Math.floor(cutMs) };
    this.#session.send({ type: "conversation.item.truncate", ...position });
  }
}
