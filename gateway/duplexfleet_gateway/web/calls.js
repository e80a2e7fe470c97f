// This page's calls, and the one state that each is in. Talk, Watch and Steer have one call each.

import { access } from "./access.js";
import { Session } from "./client.js";

/** The names of this page's sessions, past and present, so that Fleet can point them out. */
export const ownSessions = new Set();

const ongoing = new Set();

export function countOngoingCalls() {
  return ongoing.size;
}

/** The names of the sessions of the calls that are going on. */
export function ongoingSessions() {
  return [...ongoing].flatMap((call) => call.sessionNames);
}

/**
 * One call, from the click that asks for it to its end. It owns its sessions, and a `signal` that
 * aborts when it ends, by which a view releases whatever else the call has used.
 *
 *   connecting  Until the view calls `confirm`. A session whose settings are refused is never live.
 *   waiting     In line for a slot, at `position`.
 *   live
 *   moving      Its worker is lost, and the gateway is finding another.
 *   resuming    Its connection is lost, and the client is making another.
 *   ended       For the cause in `ending`, which is {code, message}. This state is final.
 *
 * Nothing here throws: every failure ends the call.
 */
export class Call {
  position = 0;
  ending = null;
  sessionNames = [];
  #lifetime = new AbortController();
  #sessionState = "connecting";
  #isConfirmed = false;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    ongoing.add(this);
  }

  get signal() {
    return this.#lifetime.signal;
  }

  get state() {
    if (this.ending) return "ended";
    if (this.#sessionState !== "open") return this.#sessionState;
    return this.#isConfirmed ? "live" : "connecting";
  }

  /** Open the session whose state is the call's. Null if the call has ended instead. */
  async connect(route, query = {}, SessionType = Session) {
    const opening = this.openSession(route, { ...query, moves: 1 }, SessionType);
    const session = await opening.catch((problem) => this.end(problem));
    if (!session) return null;
    return session.on("state", ({ state, position, problem }) => {
      if (state === "closed") return this.end(problem ?? { code: "closed" });
      [this.#sessionState, this.position] = [state, position];
      this.#onChange();
    });
  }

  /** Open a session that closes with the call. Unlike `connect`, this throws a refused key. */
  async openSession(route, query, SessionType = Session) {
    const secret = await access.secret();
    if (this.ending) return null;
    const session = new SessionType(route, { query, secret });
    this.signal.addEventListener("abort", () => session.close());
    return session;
  }

  /** The gateway has told the name of one of the call's sessions. */
  addName(name) {
    this.sessionNames.push(name);
    ownSessions.add(name);
  }

  /** The model has accepted the call and its settings. */
  confirm() {
    this.#isConfirmed = true;
    this.#onChange();
  }

  /** Only the first ending counts. */
  end(ending) {
    if (this.ending) return;
    this.ending = ending;
    ongoing.delete(this);
    this.#lifetime.abort(ending);
    this.#onChange();
  }
}
