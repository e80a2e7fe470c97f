// What went wrong, in plain words.

const FULL = "The fleet is full: every slot is taken. Try again in a moment.";

const BY_CODE = {
  at_capacity: FULL,
  resource_exhausted: FULL,
  no_worker: "No worker serves this model yet. Start one, or wait until it has warmed up.",
  unauthorized: "The gateway did not accept your key. Enter a valid one at the top of the page.",
  connection_lost: "The connection to the gateway was lost. Start again when it is back.",
  session_resume_expired: "The connection was away for too long, and the session has ended.",
  idle_timeout: "The session was closed, since nothing was said for a while.",
};

const BY_DEVICE_ERROR = {
  NotAllowedError: (device) => `The browser denied the ${device}. Allow it beside the address.`,
  NotFoundError: (device) => `No ${device} was found.`,
  NotReadableError: (device) => `The ${device} is in use by another program.`,
};

export function explain({ code, message }) {
  return BY_CODE[code] ?? `${message.charAt(0).toUpperCase()}${message.slice(1)}.`;
}

export function explainDevice(error, device) {
  if (!isSecureContext) {
    return `Browsers give the ${device} only to https:// pages and to localhost, and this is neither.`;
  }
  return BY_DEVICE_ERROR[error.name]?.(device) ?? `This browser cannot share the ${device}.`;
}
