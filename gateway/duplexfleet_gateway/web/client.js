// A browser client for duplexfleet. It has no dependencies: copy it into your own page.
//
//   const session = new Session("/v1/mage-vl/duplex", { query: { model: "echo" } });
//   session.on("response.delta", (event) => console.log(event.data));
//   session.send({ type: "input.append", modality: "text", data: "hello" });
//
// If the connection drops, the session goes on over another, and no message is lost or repeated.

const HOLD_MS = 35_000; // The gateway's 30 s, and the lease that has to lapse before them.
const ATTEMPT_MS = 5_000;
const RETRY_MS = 500;
const ACK_EVERY = 32;
const MAX_UNCONFIRMED_CHARS = 16_000_000;
const FINAL_CODES = ["invalid_resume_token", "invalid_session_resume", "session_resume_expired"];
export const LOST = { code: "connection_lost", message: "the connection was lost" };

/**
 * Listen to the server's events by their type, and to three of its own:
 *   "binary"   an ArrayBuffer
 *   "problem"  {code, message}, for an `error` in any route's form, or a failed voice reply
 *   "state"    {state, position, problem}; state is waiting, open, resuming or closed. With
 *              `moves: 1` in the query it is moving, and not open, while the session has no worker
 */
export class Session {
  #url;
  #protocols;
  #socket;
  #sockets = new Set(); // With those that a resume has not yet replaced.
  #handlers = new Map();
  #state = "connecting";
  #isMoving = false;
  #problem = null;
  #resumeToken = null;
  #giveUpAt = 0;
  #attempts = 0;
  #timer;
  #received = 0; // The number of the server's last message.
  #acknowledged = 0;
  #unconfirmed = []; // What we may have to send again.
  #unconfirmedChars = 0;
  #confirmed = 0; // How many messages came before those.
  #isWritable = false;

  /** `secret` is a client secret, from your server or from `mintSecret`. */
  constructor(route, { gateway = location.href, query = {}, secret } = {}) {
    this.#url = new URL(route, gateway);
    this.#url.protocol = this.#url.protocol.replace("http", "ws");
    this.#url.search = new URLSearchParams({ ...query, resume: 1 });
    this.#protocols = secret ? ["realtime", `openai-insecure-api-key.${secret}`] : [];
    addEventListener("online", this.#resume); // The old socket may be dead and not know it.
    this.#connect(this.#url);
  }

  on(type, handler) {
    this.#handlers.set(type, [...(this.#handlers.get(type) ?? []), handler]);
    return this;
  }

  /** At any time: what cannot be sent now waits for the next connection, up to 16 MB. */
  send(event) {
    if (this.#state === "closed") return;
    const text = JSON.stringify(event);
    this.#unconfirmed.push(text);
    this.#unconfirmedChars += text.length;
    if (this.#isWritable) this.#socket.send(text);
    while (this.#unconfirmedChars > MAX_UNCONFIRMED_CHARS) {
      if (!this.#isWritable) return this.#end(LOST);
      this.#confirm(this.#confirmed + 1); // It has long been on its way. A resume would tell if not.
    }
  }

  close() {
    this.#end(null);
  }

  #connect(url) {
    const socket = (this.#socket = new WebSocket(url, this.#protocols));
    const ifCurrent = (handler) => (event) => socket === this.#socket && handler(event);
    this.#sockets.add(socket);
    socket.binaryType = "arraybuffer";
    socket.onopen = ifCurrent(() => this.#resumeToken || this.#flush());
    socket.onmessage = ifCurrent(({ data }) => this.#receive(data));
    socket.onclose = ifCurrent((closing) => this.#closed(closing));
  }

  #flush() {
    this.#isWritable = true;
    for (const text of this.#unconfirmed) this.#socket.send(text);
  }

  #receive(data) {
    if (typeof data !== "string") {
      this.#received += 1;
      return this.#emit("binary", data);
    }
    const event = JSON.parse(data);
    this.#resumeToken = event.resume_token ?? this.#resumeToken;
    if (event.type === "session.waiting") return this.#become("waiting", event);
    if (event.type === "session.resumed") return this.#resumed(event);
    if (event.server_event_seq) this.#note(event);
    const problem = problemIn(event);
    this.#problem = problem ?? this.#problem;
    if (problem && this.#state === "open") this.#emit("problem", problem);
    this.#emit(event.type, event);
  }

  #note({ type, server_event_seq, inputs_received }) {
    this.#received = server_event_seq;
    this.#confirm(inputs_received);
    if (server_event_seq >= this.#acknowledged + ACK_EVERY) {
      this.#acknowledged = server_event_seq;
      this.#socket.send(JSON.stringify({ type: "session.event_ack", server_event_seq }));
    }
    const isAboutMove = type === "session.moving" || type === "session.moved";
    if (isAboutMove) this.#isMoving = type === "session.moving";
    if (isAboutMove || this.#state !== "open") this.#become("open");
  }

  #confirm(count) {
    for (; this.#confirmed < count && this.#unconfirmed.length; this.#confirmed += 1) {
      this.#unconfirmedChars -= this.#unconfirmed.shift().length;
    }
  }

  #closed({ code, reason }) {
    this.#isWritable = false;
    const isCut = [1001, 1006].includes(code) || reason === "resume";
    const mayGoOn = this.#state === "resuming" ? !FINAL_CODES.includes(this.#problem?.code) : isCut;
    if (this.#resumeToken && mayGoOn) {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(this.#resume, this.#state === "resuming" ? RETRY_MS : 0);
    } else if (code === 1000 && !reason) {
      this.#end(null);
    } else {
      // A worker may refuse a session that the gateway has admitted.
      const isRefused = this.#state !== "open" || reason === "session unavailable";
      const isTheCause = isRefused || this.#problem?.code === reason;
      this.#end((isTheCause && this.#problem) || { ...LOST, code: reason || LOST.code });
    }
  }

  // The old socket is left open: to close it properly would end the session.
  #resume = () => {
    if (!this.#resumeToken) return;
    if (this.#state !== "resuming") {
      this.#giveUpAt = Date.now() + HOLD_MS;
      this.#become("resuming");
    }
    if (Date.now() > this.#giveUpAt) return this.#end(LOST);
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#socket.close();
    const url = new URL(this.#url);
    url.searchParams.set("resume_token", this.#resumeToken);
    url.searchParams.set("last_seq", this.#received);
    url.searchParams.set("resume_attempt", ++this.#attempts);
    this.#isWritable = false;
    this.#problem = null;
    this.#connect(url);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(this.#resume, ATTEMPT_MS);
  };

  #resumed({ inputs_received }) {
    clearTimeout(this.#timer);
    if (inputs_received < this.#confirmed) return this.#end(LOST);
    this.#closeOthers();
    this.#confirm(inputs_received);
    this.#flush();
    this.#become("open");
  }

  #end(problem) {
    if (this.#state === "closed") return;
    clearTimeout(this.#timer);
    removeEventListener("online", this.#resume);
    this.#socket = null;
    this.#isWritable = false;
    this.#closeOthers();
    this.#become("closed", { problem });
  }

  #closeOthers() {
    for (const socket of this.#sockets) if (socket !== this.#socket) socket.close(1000);
    this.#sockets = new Set(this.#socket ? [this.#socket] : []);
  }

  #become(state, { position, problem } = {}) {
    this.#state = state;
    const told = state === "open" && this.#isMoving ? "moving" : state;
    this.#emit("state", { state: told, position, problem });
  }

  #emit(type, event) {
    for (const handler of this.#handlers.get(type) ?? []) handler(event);
  }
}

/** The {code, message} of an `error` in any route's form, or of a failed voice reply; else null. */
export function problemIn(event) {
  if (event.type !== "error" && !(event.type === "response.done" && event.error)) return null;
  const { code, message = event.error } = typeof event.error === "object" ? event.error : event;
  return { code, message };
}

/** The headers that show `key`, if there is one, to an HTTP route. */
export function authorization(key) {
  // A header holds bytes, which the browser takes as Latin-1.
  const bearer = String.fromCharCode(...new TextEncoder().encode(`Bearer ${key}`));
  return key ? { Authorization: bearer } : {};
}

/** An HTTP route's JSON. A failure is thrown as an Error with a `code`. */
export async function request(route, { gateway = location.href, key, method = "GET" } = {}) {
  const headers = authorization(key);
  let failure = LOST;
  try {
    const signal = AbortSignal.timeout(ATTEMPT_MS);
    const reply = await fetch(new URL(route, gateway), { method, headers, signal });
    const body = await reply.json();
    if (reply.ok) return body;
    failure = body.error ?? failure;
  } catch {
    // No answer, or one from a proxy in front of a gateway that is away.
  }
  throw Object.assign(new Error(failure.message), { code: failure.code });
}

/** In a product, your server does this, so that the page never sees the API key. */
export async function mintSecret(options) {
  return (await request("/v1/realtime/client_secrets", { ...options, method: "POST" })).value;
}

export function toBase64(buffer) {
  const bytes = new Uint8Array(buffer);
  let text = "";
  for (let at = 0; at < bytes.length; at += 8192) {
    text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  }
  return btoa(text);
}

export function fromBase64(text) {
  return Uint8Array.from(atob(text), (char) => char.charCodeAt(0)).buffer;
}
