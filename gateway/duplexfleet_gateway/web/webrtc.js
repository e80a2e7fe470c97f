// A session over WebRTC. Its events are on a data channel, and its sound is a track each way.

import { LOST, authorization, problemIn } from "./client.js";

const CONNECT_MS = 15_000; // From the gateway's answer. A browser may keep trying for much longer.

/**
 * Has the methods and the events of `Session`, and also "sound", with the model's MediaStream.
 * It cannot resume, since only the gateway that has answered it holds its keys.
 */
export class WebRtcSession {
  #peer = new RTCPeerConnection(); // The gateway's address is in its answer, so no STUN is needed.
  #sender = this.#peer.addTransceiver("audio").sender;
  #channel = this.#peer.createDataChannel("oai-events");
  #request = new AbortController();
  #handlers = new Map();
  #state = "connecting";
  #unsent = []; // Until the channel opens.
  #cause = LOST; // Of the ending, should the connection close now.
  #timer;

  constructor(route, { query = {}, secret } = {}) {
    const [peer, channel] = [this.#peer, this.#channel];
    peer.ontrack = ({ track }) => this.#emit("sound", new MediaStream([track]));
    peer.onconnectionstatechange = () => peer.connectionState === "failed" && this.#end(this.#cause);
    channel.onopen = () => {
      clearTimeout(this.#timer);
      this.#cause = LOST;
      for (const text of this.#unsent.splice(0)) channel.send(text);
    };
    channel.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    channel.onclose = () => this.#end(this.#cause);
    addEventListener("pagehide", this.close); // Otherwise the call would keep its slot for a while.
    this.#connect(`${route}?${new URLSearchParams(query)}`, secret).catch(() => this.#end(LOST));
  }

  on(type, handler) {
    this.#handlers.set(type, [...(this.#handlers.get(type) ?? []), handler]);
    return this;
  }

  send(event) {
    if (this.#channel.readyState === "connecting") this.#unsent.push(JSON.stringify(event));
    else if (this.#channel.readyState === "open") this.#channel.send(JSON.stringify(event));
  }

  /** Send this track's sound from now on, until it is stopped. */
  sendTrack(track) {
    if (this.#state !== "closed") this.#sender.replaceTrack(track);
  }

  close = () => this.#end(null);

  async #connect(url, secret) {
    await this.#peer.setLocalDescription();
    const reply = await fetch(url, {
      method: "POST",
      headers: { "Content-Type": "application/sdp", ...authorization(secret) },
      body: this.#peer.localDescription.sdp,
      signal: this.#request.signal, // A caller in line is answered when its turn comes.
    });
    if (!reply.ok) return this.#end((await reply.json()).error ?? LOST);
    const sdp = await reply.text();
    this.#cause = unreachable(sdp);
    this.#timer = setTimeout(() => this.#end(this.#cause), CONNECT_MS);
    await this.#peer.setRemoteDescription({ type: "answer", sdp });
  }

  #receive(event) {
    const { type } = event;
    const problem = problemIn(event);
    // A channel closes without a reason. An error that nothing has followed is that reason.
    if (type !== "session.expired") this.#cause = type === "error" ? problem : LOST;
    if (type === "session.moving") this.#become("moving");
    if (type === "session.created" || type === "session.moved") this.#become("open");
    if (problem && this.#state !== "connecting") this.#emit("problem", problem);
    this.#emit(type, event);
  }

  #end(problem) {
    if (this.#state === "closed") return;
    clearTimeout(this.#timer);
    removeEventListener("pagehide", this.close);
    this.#request.abort();
    this.#peer.close();
    this.#become("closed", problem);
  }

  #become(state, problem) {
    this.#state = state;
    this.#emit("state", { state, problem });
  }

  #emit(type, event) {
    for (const handler of this.#handlers.get(type) ?? []) handler(event);
  }
}

function unreachable(answerSdp) {
  const candidates = [...answerSdp.matchAll(/^a=candidate:(?:\S+ ){4}(\S+) (\d+)/gm)];
  const places = new Set(candidates.map(([, address, port]) => `port ${port} of ${address}`));
  const message =
    `The gateway answered, but its media could not be reached at ${[...places].join(" or ")}. ` +
    "Open that port for UDP and TCP, and give the gateway's public address as --webrtc-address. " +
    "Or choose WebSocket.";
  return { code: "media_unreachable", message };
}
