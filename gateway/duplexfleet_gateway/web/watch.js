// Watch: a vision model sees a frame each second, remarks on what changes, and answers questions.

import { element, fromTemplate, inLog, onTyped, partsOf, setText } from "./dom.js";
import { explainDevice } from "./problems.js";
import { Studio, ownSessions } from "./studio.js";

const FRAME_MS = 1000;
const MAX_SIDE_PX = 768;
const KEPT_FRAMES = 120; // A slow model speaks of one that was sent some time ago.
const FIRST_QUESTION = "Describe this in one sentence.";

const root = document.querySelector("[data-view=watch]");
const studio = new Studio(root, ["vision"]);
const { parts } = studio;

export const offer = (models) => studio.offer(models);

parts.camera.addEventListener("click", () => {
  watchDevice("camera", () => navigator.mediaDevices.getUserMedia({ video: true }));
});
parts.screen.addEventListener("click", () => {
  watchDevice("screen", () => navigator.mediaDevices.getDisplayMedia({ video: true }));
});
parts.choose.addEventListener("click", () => parts.file.click());
parts.file.addEventListener("change", () => {
  if (parts.file.files[0]) watchFile(parts.file.files[0]);
  parts.file.value = "";
});
parts.stop.addEventListener("click", () => {
  parts.camera.focus(); // This button is about to go.
  studio.stop();
});
root.addEventListener("drop", (event) => {
  if (event.dataTransfer.files[0]) watchFile(event.dataTransfer.files[0]);
});
onTyped(parts.typed, (question) => {
  studio.type(question);
  if (!studio.isLive) studio.say("Now choose something to look at, and it will answer that.");
});

async function watchDevice(device, open) {
  const signal = studio.begin();
  try {
    const stream = await open();
    const release = () => stream.getTracks().forEach((track) => track.stop());
    if (signal.aborted) return release();
    signal.addEventListener("abort", release);
    stream.getVideoTracks()[0].onended = () => studio.stop(); // The browser's own stop button.
    await play({ srcObject: stream, controls: false });
  } catch (error) {
    return fail(signal, explainDevice(error, device));
  }
  await watch(parts.video, signal);
}

async function watchFile(file) {
  const signal = studio.begin();
  const src = URL.createObjectURL(file);
  signal.addEventListener("abort", () => URL.revokeObjectURL(src));
  // By its content, since a file's name may be wrong or say nothing.
  const picture = element("img", { src });
  const isPicture = await picture.decode().then(
    () => true,
    () => false,
  );
  if (signal.aborted) return;
  try {
    if (isPicture) parts.picture.src = src;
    else await play({ srcObject: null, src, controls: true });
  } catch {
    return fail(signal, `This browser cannot show ${file.name}. Try a JPEG, PNG, MP4 or WebM.`);
  }
  await watch(isPicture ? picture : parts.video, signal);
}

async function play(source) {
  await Object.assign(parts.video, source).play();
  if (!parts.video.videoWidth) throw new Error("it has no picture");
}

function fail(signal, text) {
  if (signal.aborted) return;
  studio.stop();
  studio.say(text);
}

async function watch(source, signal) {
  const session = await studio.connect(signal, "/v1/mage-vl/duplex", { model: studio.model.id });
  if (!session) return;
  const isMoving = source === parts.video;
  const frames = new Map();
  let count = 0;
  let timer, entry, question;

  function sendFrame() {
    const [segment_id, image_base64] = [String(++count), snapshot(source)];
    frames.set(segment_id, image_base64);
    frames.delete(String(count - KEPT_FRAMES));
    session.send({ type: "input.append", modality: "image", data: { image_base64, segment_id } });
  }

  function ask(text) {
    question = text;
    if (isMoving) sendFrame();
    session.send({ type: "input.append", modality: "text", data: text });
    setText(parts.asking, text);
  }

  signal.addEventListener("abort", () => {
    clearInterval(timer);
    parts.video.pause();
    delete root.dataset.source;
    setText(parts.asking, "");
    if (entry && !entry.matches(".done, .failed")) entry.classList.add("cut");
  });
  root.dataset.source = isMoving ? "video" : "picture";
  parts.log.replaceChildren();
  if (!isMoving) sendFrame();
  if (!studio.takeTyping(ask)) ask(FIRST_QUESTION);

  session
    .on("session.created", ({ session_id }) => {
      ownSessions.add(session_id);
      if (isMoving) timer = setInterval(() => source.paused || sendFrame(), FRAME_MS);
    })
    .on("response.created", ({ segment_id, cause }) => {
      entry = fromTemplate("remark");
      const { frame, heading } = partsOf(entry);
      if (frames.has(segment_id)) frame.src = frames.get(segment_id);
      else frame.remove();
      setText(heading, cause === "question" ? question : "Something changed");
      entry.classList.add(cause);
      if (cause === "question") setText(parts.asking, "");
      inLog(parts.log, () => parts.log.append(entry));
    })
    .on("response.delta", ({ modality, data }) => {
      if (modality === "text") inLog(parts.log, () => partsOf(entry).words.append(data));
    })
    .on("response.done", ({ status }) =>
      entry.classList.add(status === "failed" ? "failed" : "done"),
    )
    .on("response.cancelled", ({ reason }) => {
      const isEmptyRemark = entry.matches(".gate") && !partsOf(entry).words.textContent;
      if (reason === "moved" || isEmptyRemark) entry.remove();
      else entry.classList.add("cut");
    });
}

/** As a `data:` URL, which the server takes as it is. */
function snapshot(source) {
  const width = source.videoWidth ?? source.naturalWidth;
  const height = source.videoHeight ?? source.naturalHeight;
  const scale = Math.min(MAX_SIDE_PX / Math.max(width, height), 1);
  const canvas = element("canvas", {
    width: Math.ceil(width * scale),
    height: Math.ceil(height * scale),
  });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG would make what is transparent black.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.85);
}
