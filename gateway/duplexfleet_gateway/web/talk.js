// Talk: a call with a voice model, which takes turns, or a lockstep model, which never stops listening.

import { access } from "./access.js";
import { LOUD, Microphone, Speaker, loudness, showLevel } from "./audio.js";
import { Session, fromBase64, toBase64 } from "./client.js";
import { onTyped, setText } from "./dom.js";
import { explain, explainDevice } from "./problems.js";
import { Studio, ownSessions } from "./studio.js";
import { Transcript } from "./transcript.js";

const SILENCE_MS = 500; // That ends a turn.
const PAUSE_MS = 1500; // After which a lockstep model's words are a new reply.
const QUIET_MS = 160; // With less, it has spoken over the caller, and there was no wait.
const MAX_BACKLOG_MS = 400;
const HEARD = "conversation.item.input_audio_transcription";

const studio = new Studio(document.querySelector("[data-view=talk]"), ["voice", "lockstep"]);
const { parts } = studio;
let canTranscribe = false;

export function offer(models) {
  canTranscribe = models.some(({ id }) => id === "transcribe");
  studio.offer(models);
}

parts.start.addEventListener("click", () => (studio.isLive ? studio.stop() : call(true)));
onTyped(parts.typed, (text) => {
  if (!studio.isLive) call(false);
  studio.type(text);
});

async function call(wantsMicrophone) {
  const { id: model, kind } = studio.model;
  const signal = studio.begin();
  const speaker = new Speaker(signal); // While the click still lets a page make sound.
  const microphone = wantsMicrophone ? await openMicrophone(signal, kind) : null;
  if (signal.aborted) return;
  if (kind === "lockstep" && !microphone) return studio.stop();
  const query = kind === "lockstep" ? { model, duplex: 1 } : { model };
  const session = await studio.connect(signal, "/v1/realtime", query);
  if (!session) return;
  session.on("session.created", ({ session: { id } }) => ownSessions.add(id));
  showLevel(parts.theirLevel, speaker.analyser, signal);
  if (microphone) showLevel(parts.yourLevel, microphone.analyser, signal);
  setText(parts.latency, "–");
  const line = { session, microphone, speaker, signal, transcript: new Transcript(parts.log) };
  (kind === "lockstep" ? converseInLockstep : converseInTurns)(line);
}

async function openMicrophone(signal, kind) {
  const consolation = kind === "lockstep" ? "" : " You can still type.";
  try {
    return await Microphone.open(signal, () => studio.say(`The microphone is gone.${consolation}`));
  } catch (error) {
    if (!signal.aborted) studio.say(explainDevice(error, "microphone") + consolation);
    return null;
  }
}

function converseInTurns({ session, microphone, speaker, transcript }) {
  let sentMs = 0;
  let asked = null; // When, and how, for the answer that has not yet been heard.
  let spoken = { id: null, ms: 0, isWhole: true };
  let cutId = null;
  let typedCount = 0;

  const output = { voice: parts.voice.value || undefined };
  const audio = { input: hearing(microphone), output };
  const instructions = parts.instructions.value;
  session.send({ type: "session.update", session: { type: "realtime", instructions, audio } });
  showHeard(session, transcript);
  session.on("session.created", () => {
    if (!microphone) return;
    microphone.onBlock = (pcm) => {
      sentMs += (1000 * pcm.length) / microphone.rateHz;
      session.send(append(pcm));
    };
  });

  // The server stops generating by itself. Only we know how much of the answer was heard.
  function interrupt() {
    if (spoken.id === cutId || (spoken.isWhole && !speaker.backlogMs)) return;
    const audio_end_ms = Math.max(Math.floor(spoken.ms - speaker.backlogMs), 0);
    session.send({
      type: "conversation.item.truncate",
      item_id: spoken.id,
      content_index: 0,
      audio_end_ms,
    });
    speaker.silence();
    transcript.markCut((cutId = spoken.id));
  }

  let responding = null;
  let isAsked = false; // A typed question waits for the response before it to end.
  function respond() {
    if (responding || !isAsked) return;
    [responding, isAsked] = ["asked", false];
    session.send({ type: "response.create" });
  }

  studio.takeTyping((text) => {
    interrupt();
    if (responding === "begun") session.send({ type: "response.cancel" });
    const content = [{ type: "input_text", text }];
    session.send({
      type: "conversation.item.create",
      item: { type: "message", role: "user", content },
    });
    asked = { at: performance.now(), span: "sending to first audio" };
    transcript.add(`typed-${++typedCount}`, "you", text);
    isAsked = true;
    respond();
  });

  session
    .on("input_audio_buffer.speech_started", interrupt)
    .on("input_audio_buffer.speech_stopped", ({ audio_end_ms }) => {
      const at = performance.now() - (sentMs - audio_end_ms) - SILENCE_MS;
      asked = { at, span: "end of speech to first audio" };
    })
    .on("response.created", () => (responding = "begun"))
    .on("response.done", () => {
      responding = null;
      spoken.isWhole = true;
      respond();
    })
    .on("problem", ({ code }) => {
      // Our request may have crossed with the start or the end of a response.
      if (code === "conversation_already_has_active_response") isAsked = true;
      else if (responding === "asked" && code !== "response_cancel_not_active") responding = null;
    })
    .on("response.output_audio_transcript.delta", ({ item_id, delta }) => {
      transcript.add(item_id, "them", delta);
    })
    .on("response.output_audio.delta", ({ item_id, delta }) => {
      if (item_id === cutId) return;
      if (item_id !== spoken.id) spoken = { id: item_id, ms: 0, isWhole: false };
      if (asked) showLatency(asked.at, asked.span);
      asked = null;
      spoken.ms += speaker.play(new Int16Array(fromBase64(delta)));
    })
    .on("conversation.item.deleted", ({ item_id }) => {
      // After a move to another worker, the answer that was under way is made again.
      if (item_id === spoken.id) speaker.silence();
      transcript.remove(item_id);
    });
}

function converseInLockstep({ session, microphone, speaker, signal, transcript }) {
  let scribe = null;
  let loudAt = null;
  let reply = { id: null, spokeAt: -Infinity };

  const chosen = { voice: parts.voice.value, instructions: parts.instructions.value };
  const format = { input_audio_format: "pcm16", sample_rate_hz: microphone.rateHz };
  session.send({ type: "session.update", session: { ...chosen, ...format } });
  session
    .on("session.created", async () => {
      microphone.onBlock = (pcm) => {
        if (loudness(pcm) > LOUD) loudAt = performance.now();
        const event = append(pcm);
        session.send(event);
        scribe?.send(event);
      };
      if (canTranscribe) scribe = await transcribe(microphone, transcript, signal);
    })
    .on("response.output_audio.delta", ({ delta }) => {
      const pcm = new Int16Array(fromBase64(delta));
      // This audio never stops, so only by skipping silence can it make up for a pause.
      if (speaker.backlogMs < MAX_BACKLOG_MS || loudness(pcm) > LOUD) speaker.play(pcm);
    })
    .on("response.output_audio_transcript.delta", ({ delta }) => {
      const now = performance.now();
      if (now - reply.spokeAt > PAUSE_MS) {
        reply = { id: `reply-${now}` };
        if (loudAt && now - loudAt > QUIET_MS) showLatency(loudAt, "end of speech to first word");
      }
      reply.spokeAt = now;
      loudAt = null;
      transcript.add(reply.id, "them", delta);
    });
}

/** A lockstep model writes down only its own words. A voice worker can add the caller's. */
async function transcribe(microphone, transcript, signal) {
  const secret = await access.secret().catch(() => undefined);
  if (signal.aborted) return null;
  const scribe = new Session("/v1/realtime", { query: { model: "transcribe" }, secret });
  const session = { type: "transcription", audio: { input: hearing(microphone) } };
  scribe.send({ type: "session.update", session });
  showHeard(scribe, transcript);
  scribe.on("session.created", ({ session: { id } }) => ownSessions.add(id));
  scribe.on(
    "state",
    ({ problem }) => problem && studio.say(`Your words are not shown. ${explain(problem)}`),
  );
  signal.addEventListener("abort", () => scribe.close());
  return scribe;
}

function hearing(microphone) {
  return {
    format: { type: "audio/pcm", rate: microphone?.rateHz },
    transcription: { model: "whisper-1" },
    turn_detection: { type: "server_vad", silence_duration_ms: SILENCE_MS },
  };
}

function showHeard(session, transcript) {
  session
    .on("input_audio_buffer.speech_started", ({ item_id }) => transcript.add(item_id, "you"))
    .on(`${HEARD}.delta`, ({ item_id, delta }) => transcript.add(item_id, "you", delta))
    .on(`${HEARD}.completed`, (event) => transcript.settle(event.item_id, event.transcript))
    .on(`${HEARD}.failed`, ({ item_id }) => transcript.remove(item_id));
}

function append(pcm) {
  return { type: "input_audio_buffer.append", audio: toBase64(pcm.buffer) };
}

function showLatency(since, span) {
  setText(parts.span, span);
  setText(parts.latency, `${Math.round(performance.now() - since)} ms`);
}
