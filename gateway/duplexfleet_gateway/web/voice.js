// A call with a voice model, which takes turns. The caller may speak, type, or do both.

import { setText } from "./dom.js";
import { SILENCE_MS, appendEvent, inputSettings, openMicrophone, showHeard } from "./hearing.js";
import { PacedReplies } from "./paced.js";
import { explainEnding } from "./problems.js";
import { Replies } from "./replies.js";

/** Owns the call's microphone, which the caller can add and take away, and the order of turns. */
export class VoiceCall {
  query = {};
  #studio;
  #call;
  #speaker;
  #showLatency;
  #session = null; // Once the call is live.
  #microphone = null;
  #microphoneUse = null; // Aborted to release it.
  #sentMs = 0;
  #asked = null; // When, and how, for the answer that has not yet been heard.
  #response = null; // "requested" or "begun", while there is one.
  #needsResponse = false; // A typed message waits for the response before it to end.
  #typed = new Map(); // By item id, until the model has the item.
  #typedCount = 0;

  constructor(studio, speaker, showLatency) {
    [this.#studio, this.#call, this.#speaker] = [studio, studio.call, speaker];
    this.#showLatency = showLatency;
    const { signal } = this.#call;
    const toggle = () => (this.#microphoneUse ? this.#releaseMicrophone() : this.useMicrophone());
    studio.parts.microphone.addEventListener("click", toggle, { signal });
    signal.addEventListener("abort", () => this.#releaseMicrophone());
  }

  async useMicrophone() {
    const { parts, notices } = this.#studio;
    const { signal } = (this.#microphoneUse = new AbortController());
    setText(parts.microphone, "Mute");
    const microphone = await openMicrophone(parts.yourLevel, signal, (why) => {
      this.#releaseMicrophone();
      notices.show("microphone", `${why} You can still type.`);
    });
    if (!microphone) return;
    notices.remove("microphone");
    this.#microphone = microphone;
    if (this.#session) this.#listen();
  }

  settings(voice, instructions) {
    const audio = { input: inputSettings(null), output: { voice: voice || undefined } };
    return { type: "realtime", instructions, audio };
  }

  run(session, transcript) {
    const { signal } = this.#call;
    const onAudio = () => this.#onAudio();
    const replies = session.sendTrack
      ? new PacedReplies(session, transcript, onAudio)
      : new Replies(session, this.#speaker, transcript, onAudio);
    this.#session = session;
    if (this.#microphone) this.#listen();
    showHeard(session, transcript);
    session
      .on("input_audio_buffer.speech_started", () => replies.cut("interrupted"))
      .on("input_audio_buffer.speech_stopped", ({ audio_end_ms }) => {
        // Over WebRTC the browser sends the sound, so the page cannot tell how late this event is.
        const lateMs = session.sendTrack ? 0 : this.#sentMs - audio_end_ms;
        const at = performance.now() - lateMs - SILENCE_MS;
        this.#asked = { at, span: "end of speech to first audio" };
      })
      .on("conversation.item.added", ({ item }) => this.#onItemAdded(item.id))
      .on("response.created", () => (this.#response = "begun"))
      .on("response.done", ({ error }) => {
        if (error) this.#studio.showFailure(error);
        this.#response = null;
        this.#respondIfNeeded();
      })
      .on("error", ({ error }) => this.#onError(error, transcript));
    signal.addEventListener("abort", () => {
      replies.cut(explainEnding(signal.reason.code));
      for (const id of this.#typed.keys()) transcript.remove(id);
    });
    this.#studio.composer.sendWith((typed) => {
      replies.cut("interrupted");
      if (session.sendTrack) session.send({ type: "output_audio_buffer.clear" });
      this.#sendTyped(typed, transcript);
    });
  }

  #releaseMicrophone() {
    this.#microphoneUse?.abort();
    this.#microphone = this.#microphoneUse = null;
    setText(this.#studio.parts.microphone, "Use microphone");
  }

  /** The microphone may be newer than the call's settings, so its rate is declared first. */
  #listen() {
    const microphone = this.#microphone;
    if (this.#session.sendTrack) return this.#session.sendTrack(microphone.track);
    const session = { type: "realtime", audio: { input: inputSettings(microphone) } };
    this.#session.send({ type: "session.update", session });
    microphone.onBlock = (pcm) => {
      this.#sentMs += (1000 * pcm.length) / microphone.rateHz;
      this.#session.send(appendEvent(pcm));
    };
  }

  #sendTyped(typed, transcript) {
    const id = `typed-${++this.#typedCount}`;
    const content = [{ type: "input_text", text: typed.text }];
    if (this.#response === "begun") this.#session.send({ type: "response.cancel" });
    this.#session.send({
      type: "conversation.item.create",
      event_id: id,
      item: { id, type: "message", role: "user", content },
    });
    this.#typed.set(id, typed);
    this.#asked = { at: performance.now(), span: "sending to first audio" };
    transcript.add(id, "you", typed.text);
  }

  /** A response is asked for only now, or it would answer a message that was refused. */
  #onItemAdded(id) {
    if (!this.#typed.has(id)) return;
    this.#typed.get(id).accept();
    this.#typed.delete(id);
    this.#needsResponse = true;
    this.#respondIfNeeded();
  }

  #respondIfNeeded() {
    if (this.#response || !this.#needsResponse) return;
    [this.#response, this.#needsResponse] = ["requested", false];
    this.#session.send({ type: "response.create", event_id: "respond" });
  }

  #onAudio() {
    if (!this.#asked) return;
    this.#showLatency(this.#asked.at, this.#asked.span);
    this.#asked = null;
    this.#studio.showSuccess();
  }

  #onError(error, transcript) {
    const { code, event_id } = error;
    // Our request has crossed with the start or the end of a response, which is no failure.
    if (code === "conversation_already_has_active_response") this.#needsResponse = true;
    else if (code !== "response_cancel_not_active") this.#studio.showFailure(error);
    if (event_id === "respond" && this.#response === "requested") this.#response = null;
    this.#typed.get(event_id)?.refuse();
    if (this.#typed.delete(event_id)) transcript.remove(event_id);
  }
}
