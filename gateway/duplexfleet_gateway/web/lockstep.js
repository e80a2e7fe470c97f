// A call with a lockstep model, which listens and speaks at the same time, and never stops.

import { LOUD, loudness } from "./audio.js";
import { fromBase64 } from "./client.js";
import { appendEvent, inputSettings, openMicrophone, showHeard } from "./hearing.js";
import { explain, explainEnding } from "./problems.js";

const PAUSE_MS = 1500; // After which the model's words are a new reply.
const QUIET_MS = 160; // With less, it has spoken over the caller, and there was no wait.
const MAX_BACKLOG_MS = 400;

/**
 * Owns the call's microphone, without which the call ends, and a second session that transcribes
 * the caller. If that one fails, the call goes on with a notice.
 */
export class LockstepCall {
  query = { duplex: 1 };
  #studio;
  #call;
  #speaker;
  #showLatency;
  #canTranscribe;
  #microphone = null;
  #transcriber = null;
  #loudAt = null;
  #reply = { id: null, spokeAt: -Infinity, words: [] };

  constructor(studio, speaker, showLatency, canTranscribe) {
    [this.#studio, this.#call, this.#speaker] = [studio, studio.call, speaker];
    [this.#showLatency, this.#canTranscribe] = [showLatency, canTranscribe];
  }

  async useMicrophone() {
    const call = this.#call;
    const onLost = (message) => call.end({ code: "no_microphone", message });
    this.#microphone = await openMicrophone(this.#studio.parts.yourLevel, call.signal, onLost);
  }

  settings(voice, instructions) {
    const sample_rate_hz = this.#microphone.rateHz;
    return { voice, instructions, input_audio_format: "pcm16", sample_rate_hz };
  }

  run(session, transcript) {
    this.#microphone.onBlock = (pcm) => {
      if (loudness(pcm) > LOUD) this.#loudAt = performance.now();
      const event = appendEvent(pcm);
      if (!session.sendTrack) session.send(event);
      this.#transcriber?.send(event);
    };
    session.sendTrack?.(this.#microphone.track);
    session
      .on("problem", (problem) => this.#studio.showFailure(problem))
      .on("response.output_audio.delta", ({ delta }) => this.#play(delta))
      .on("response.output_audio_transcript.delta", ({ delta }) => this.#show(delta, transcript));
    this.#call.signal.addEventListener("abort", () => this.#cut(transcript));
    if (this.#canTranscribe) this.#transcribe(transcript);
  }

  #play(delta) {
    const pcm = new Int16Array(fromBase64(delta));
    // This audio never stops, so only by skipping silence can it make up for a pause.
    if (this.#speaker.backlogMs < MAX_BACKLOG_MS || loudness(pcm) > LOUD) this.#speaker.play(pcm);
  }

  #show(text, transcript) {
    const now = performance.now();
    if (now - this.#reply.spokeAt > PAUSE_MS) {
      this.#reply = { id: `reply-${now}`, words: [] };
      this.#studio.showSuccess();
      if (this.#loudAt && now - this.#loudAt > QUIET_MS) {
        this.#showLatency(this.#loudAt, "end of speech to first word");
      }
    }
    this.#reply.spokeAt = now;
    // A word comes with the audio in which it begins.
    this.#reply.words.push({ text, playsAtMs: this.#speaker.nowMs + this.#speaker.backlogMs });
    this.#loudAt = null;
    transcript.add(this.#reply.id, "them", text);
  }

  #cut(transcript) {
    const { id, words } = this.#reply;
    const heard = words.filter(({ playsAtMs }) => playsAtMs <= this.#speaker.nowMs);
    if (heard.length === words.length) return;
    const why = explainEnding(this.#call.ending.code);
    transcript.cut(id, heard.map(({ text }) => text).join(""), why);
  }

  /** A lockstep model writes down only its own words. A voice worker can add the caller's. */
  async #transcribe(transcript) {
    const report = (problem) => {
      if (!problem || this.#call.ending) return;
      this.#studio.notices.show("transcriber", `Your words are not shown. ${explain(problem)}`);
    };
    const opening = this.#call.openSession("/v1/realtime", { model: "transcribe" });
    const transcriber = await opening.catch(report);
    if (!transcriber) return;
    const session = { type: "transcription", audio: { input: inputSettings(this.#microphone) } };
    transcriber.send({ type: "session.update", session });
    showHeard(transcriber, transcript);
    this.#transcriber = transcriber
      .on("session.created", ({ session: { id } }) => this.#call.addName(id))
      .on("state", ({ problem }) => report(problem));
  }
}
