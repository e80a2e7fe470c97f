// Turns keys and drags on an element into a camera's velocity.

const AXES = {
  KeyW: ["forward", 1],
  ArrowUp: ["forward", 1],
  KeyS: ["forward", -1],
  ArrowDown: ["forward", -1],
  KeyA: ["right", -1],
  KeyD: ["right", 1],
  ArrowLeft: ["turn", -1],
  ArrowRight: ["turn", 1],
};
const WORDS = {
  forward: ["back", "forward"],
  right: ["left", "right"],
  turn: ["turn left", "turn right"],
};
const STEP = 0.25; // Units, and radians, for each of the camera's steps.
const TURN = 0.07;
const DRAG_PX = 50; // For each notch of speed. Notches keep a drag from flooding the session.
const MAX_NOTCHES = 2;

/** Calls `onChange(data, words)` whenever the velocity changes, until `signal` aborts. */
export function followJoystick(surface, onChange, signal) {
  const held = new Set();
  let grip = null;
  let drag = {};
  let last = "0,0,0";

  function report() {
    const speed = { forward: 0, right: 0, turn: 0, ...drag };
    for (const code of held) speed[AXES[code][0]] += AXES[code][1];
    const current = Object.values(speed).join();
    if (current === last) return;
    last = current;
    const half = (speed.turn * TURN) / 2;
    const translation = [speed.right * STEP, 0, speed.forward * STEP];
    const moving = Object.entries(speed).filter(([, notches]) => notches);
    const words = moving.map(([axis, notches]) => WORDS[axis][Number(notches > 0)]);
    onChange(
      { translation, rotation: [0, Math.sin(half), 0, Math.cos(half)] },
      words.join(", ") || "stop",
    );
  }

  function on(types, handler) {
    const listener = (event) => {
      handler(event);
      report();
    };
    for (const type of types) surface.addEventListener(type, listener, { signal });
  }

  const notches = (px) => Math.max(-MAX_NOTCHES, Math.min(Math.round(px / DRAG_PX), MAX_NOTCHES));
  on(["keydown"], (event) => {
    if (!(event.code in AXES) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    held.add(event.code);
  });
  on(["keyup"], (event) => held.delete(event.code));
  on(["blur"], () => held.clear());
  on(["pointerdown"], (event) => {
    grip = event;
    surface.setPointerCapture(event.pointerId);
  });
  on(["pointermove"], ({ clientX, clientY }) => {
    if (grip)
      drag = { turn: notches(clientX - grip.clientX), forward: notches(grip.clientY - clientY) };
  });
  on(["pointerup", "pointercancel"], () => ([grip, drag] = [null, {}]));
}
