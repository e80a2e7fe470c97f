// A voice model's replies over WebRTC, which the gateway plays out, and cuts to what was heard.

import { MOVED, NOTES } from "./replies.js";

/**
 * Does the job of `Replies` where the page never holds the audio. The page cannot tell which words
 * were played, so it asks the model for what is left of a reply that has been cut.
 */
export class PacedReplies {
  #session;
  #transcript;
  #replies = new Map(); // By response id.
  #responseIds = new Map(); // By item id.

  constructor(session, transcript, onAudio) {
    [this.#session, this.#transcript] = [session, transcript];
    const replies = this.#replies;
    session
      .on("response.created", ({ response: { id } }) => {
        replies.set(id, { hasSound: false, isOver: false, why: null });
      })
      .on("response.output_item.added", ({ response_id, item }) => {
        this.#responseIds.set(item.id, response_id);
      })
      .on("response.output_audio_transcript.delta", ({ response_id, delta }) => {
        if (!replies.get(response_id).why) transcript.add(response_id, "them", delta);
      })
      .on("output_audio_buffer.started", ({ response_id }) => {
        replies.get(response_id).hasSound = true;
        onAudio();
      })
      .on("output_audio_buffer.stopped", ({ response_id }) => {
        replies.get(response_id).isOver = true;
      })
      .on("response.done", ({ response }) => this.#end(response))
      .on("conversation.item.truncated", ({ item_id }) => this.#retrieve(item_id))
      .on("conversation.item.retrieved", ({ item }) => {
        const id = this.#responseIds.get(item.id);
        const heard = item.content.map(({ transcript }) => transcript).join("");
        transcript.cut(id, heard, replies.get(id).why ?? "interrupted");
      });
  }

  /** Mark the replies that are still being made or played. */
  cut(why) {
    for (const [id, reply] of this.#replies) {
      if (reply.isOver) continue;
      Object.assign(reply, { isOver: true, why });
      if (reply.hasSound) this.#transcript.note(id, why);
      else this.#transcript.cut(id, "", why);
    }
  }

  #end({ id, status, output }) {
    const reply = this.#replies.get(id);
    // Our own cancel, and the model's at the caller's speech, come after `cut`. Any other is a move.
    if (status === "cancelled" && !reply.why) return this.cut(MOVED);
    // If all of its sound has been played, nothing is truncated. Its text may still be ahead.
    if (status === "cancelled" && reply.hasSound) output.forEach((item) => this.#retrieve(item.id));
    if (!(status in NOTES)) return;
    this.#transcript.add(id, "them");
    this.#transcript.note(id, NOTES[status]);
    reply.isOver ||= status === "failed";
  }

  #retrieve(item_id) {
    this.#session.send({ type: "conversation.item.retrieve", item_id });
  }
}
