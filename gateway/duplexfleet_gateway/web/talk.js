// Talk: a call with a voice model, which takes turns, or a lockstep model, which never stops listening.

import { Speaker, StreamSpeaker, showLevel } from "./audio.js";
import { setText } from "./dom.js";
import { LockstepCall } from "./lockstep.js";
import { Studio } from "./studio.js";
import { Transcript } from "./transcript.js";
import { VoiceCall } from "./voice.js";
import { WebRtcSession } from "./webrtc.js";

const studio = new Studio(document.querySelector("[data-view=talk]"), ["voice", "lockstep"], () => {
  if (!studio.hasCall) talk(false);
  studio.composer.submit();
});
const { parts } = studio;
let canTranscribe = false;

export function offer(models) {
  canTranscribe = models.some(({ id }) => id === "transcribe");
  return studio.offer(models);
}

parts.start.addEventListener("click", () => {
  if (studio.hasCall) studio.call.end({ code: "hung_up" });
  else talk(true);
});

async function talk(wantsMicrophone) {
  const { id: model, kind } = studio.settings.model;
  const call = studio.begin();
  const usesWebRtc = parts.transport.value === "webrtc";
  // It is made now, while the click still lets a page make sound.
  const speaker = usesWebRtc ? new StreamSpeaker(call.signal) : new Speaker(call.signal);
  const spoken =
    kind === "lockstep"
      ? new LockstepCall(studio, speaker, showLatency, canTranscribe)
      : new VoiceCall(studio, speaker, showLatency);
  // The browser's prompt may go unanswered, and only a lockstep call cannot begin without sound.
  const opening = wantsMicrophone && spoken.useMicrophone();
  if (kind === "lockstep") await opening;
  const session = await (usesWebRtc
    ? call.connect("/v1/realtime/calls", { model }, WebRtcSession)
    : call.connect("/v1/realtime", { model, ...spoken.query }));
  if (!session) return;

  // The call is live only once the model has taken its settings. Until then the last call's
  // transcript stays, and any error refuses the call.
  let isLive = false;
  const settings = spoken.settings(parts.voice.value, parts.instructions.value);
  session.send({ type: "session.update", session: settings });
  session
    .on("sound", (stream) => speaker.playStream(stream))
    .on("session.created", ({ session: { id } }) => call.addName(id))
    .on("problem", (problem) => isLive || call.end(problem))
    .on("session.updated", () => {
      if (isLive) return;
      isLive = true;
      call.confirm();
      setText(parts.latency, "–");
      setText(parts.span, "wait for a reply");
      showLevel(parts.theirLevel, speaker.analyser, call.signal);
      spoken.run(session, new Transcript(parts.log, call.signal));
    });
}

function showLatency(since, span) {
  setText(parts.span, span);
  setText(parts.latency, `${Math.round(performance.now() - since)} ms`);
}
