// What went wrong, and why a call has ended, in plain words.

const FULL = "The fleet is full: every slot is taken. Try again in a moment.";
const NO_WORKER = "No worker serves this model yet. Start one, or wait until it has warmed up.";

const BY_CODE = {
  at_capacity: FULL,
  resource_exhausted: FULL,
  no_worker: NO_WORKER,
  model_not_found: NO_WORKER,
  unauthorized: "The gateway did not accept your key. Enter a valid one at the top of the page.",
  connection_lost: "The connection to the gateway was lost. Start again when it is back.",
  session_resume_expired: "The connection was away for too long, and the session has ended.",
  idle_timeout: "The session was closed, since nothing was said for a while.",
};

// These are in the past tense, so they stay true when the cause has passed.
const ENDINGS = {
  // The page's own.
  hung_up: "you hung up",
  stopped: "you stopped it",
  complete: "the video reached its full length",
  closed: "the model closed it",
  no_microphone: "there was no microphone",
  source_ended: "the camera or screen was withdrawn",
  unplayable: "the browser could not play it",
  media_unreachable: "the media port could not be reached",
  // The gateway's.
  at_capacity: "the fleet was full",
  resource_exhausted: "the fleet was full",
  no_worker: "there was no worker",
  model_not_found: "there was no worker",
  not_found: "the gateway does not serve it",
  model_not_allowed: "the key may not use the model",
  unauthorized: "the key was refused",
  too_many_sessions: "the key was at its limit",
  rate_limited: "the key was at its limit",
  limit_exceeded: "a request was over a limit",
  message_too_large: "a request was over a limit",
  invalid_event: "a request was refused",
  invalid_media: "the file could not be read",
  unknown_voice: "the voice was unknown",
  connection_lost: "the connection was lost",
  session_resume_expired: "the client was away too long",
  session_replaced: "it was resumed elsewhere",
  slow_client: "the client stopped reading",
  idle_timeout: "it was idle too long",
  stall_timeout: "the model stalled",
  kicked: "an operator ended it",
  preempted: "a caller needed its slot",
  worker_lost: "its worker was lost",
  session_crashed: "it crashed its workers",
  model_error: "the model failed",
  shutting_down: "the server shut down",
  redis_unavailable: "Redis was unavailable",
};

// By the last part of a field's path.
const FIELDS = { instructions: "The instructions", prompt: "A prompt", text: "A message" };

const BY_DEVICE_ERROR = {
  NotAllowedError: (device) => `The browser denied the ${device}. Allow it beside the address.`,
  NotFoundError: (device) => `No ${device} was found.`,
  NotReadableError: (device) => `The ${device} is in use by another program.`,
};

/** A sentence or two, for a notice. */
export function explain({ code, message }) {
  const [, field, limit] = message.match(/^(?:\S+\.)?(\w+) is over the limit of (.+)/) ?? [];
  if (Object.hasOwn(FIELDS, field)) return `${FIELDS[field]} may be at most ${limit} long.`;
  return BY_CODE[code] ?? message.replace(/^./, (c) => c.toUpperCase()).replace(/\.?$/, ".");
}

/** A few words, to follow "Ended: ". */
export function explainEnding(code) {
  return ENDINGS[code] ?? "something failed";
}

export function explainDevice(error, device) {
  if (!isSecureContext) {
    return `Browsers give the ${device} only to https:// pages and to localhost, and this is neither.`;
  }
  return BY_DEVICE_ERROR[error.name]?.(device) ?? `This browser cannot share the ${device}.`;
}
