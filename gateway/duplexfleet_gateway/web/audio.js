// A microphone that gives blocks of PCM, and a speaker that plays them without a seam.

const OUTPUT_RATE_HZ = 24_000;
const INPUT_RATES_HZ = [8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000];
const LEAD_S = 0.12; // Buffered before playback starts, against jitter.

export const LOUD = 0.02;

/** The root mean square of 16-bit samples, from 0 to 1. */
export function loudness(pcm) {
  return Math.sqrt(pcm.reduce((sum, sample) => sum + sample * sample, 0) / pcm.length) / 32768;
}

/** At the device's own rate where the server takes it: not every browser resamples a stream. */
function inputContext() {
  const context = new AudioContext();
  if (INPUT_RATES_HZ.includes(context.sampleRate)) return context;
  context.close();
  return new AudioContext({ sampleRate: OUTPUT_RATE_HZ });
}

export class Microphone {
  onBlock = () => {};

  /** It is released when `signal` aborts. `onLost` is called if it is unplugged or withdrawn. */
  static async open(signal, onLost) {
    const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true };
    const stream = await navigator.mediaDevices.getUserMedia({ audio });
    let context = null;
    const release = () => {
      signal.removeEventListener("abort", release);
      stream.getTracks().forEach((track) => track.stop());
      context?.close();
    };
    try {
      context = inputContext();
      await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
      signal.throwIfAborted();
      signal.addEventListener("abort", release);
      stream.getAudioTracks()[0].onended = onLost;
      return new Microphone(context, context.createMediaStreamSource(stream));
    } catch (error) {
      release();
      throw error;
    }
  }

  constructor(context, source) {
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(context, "capture", options);
    capture.port.onmessage = ({ data }) => this.onBlock(data);
    this.rateHz = context.sampleRate;
    [this.track] = source.mediaStream.getAudioTracks();
    this.analyser = context.createAnalyser();
    source.connect(capture);
    source.connect(this.analyser);
  }
}

export class Speaker {
  // At the audio's own rate: pieces that are resampled one by one click where they meet.
  #context = new AudioContext({ sampleRate: OUTPUT_RATE_HZ });
  #playing = new Set();
  #endSample = 0;
  analyser = this.#context.createAnalyser();

  constructor(signal) {
    this.analyser.connect(this.#context.destination);
    signal.addEventListener("abort", () => this.#context.close());
  }

  /** The time on the clock by which it plays. */
  get nowMs() {
    return this.#context.currentTime * 1000;
  }

  /** How much is queued and not yet heard. */
  get backlogMs() {
    return Math.max(this.#endSample / OUTPUT_RATE_HZ - this.#context.currentTime, 0) * 1000;
  }

  /** Returns the piece's length in milliseconds. */
  play(pcm) {
    const context = this.#context;
    const buffer = context.createBuffer(1, pcm.length, OUTPUT_RATE_HZ);
    buffer.getChannelData(0).set(Float32Array.from(pcm, (sample) => sample / 32768));
    if (!this.backlogMs)
      this.#endSample = Math.ceil((context.currentTime + LEAD_S) * OUTPUT_RATE_HZ);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(this.analyser);
    source.onended = () => this.#playing.delete(source);
    source.start(this.#endSample / OUTPUT_RATE_HZ);
    this.#playing.add(source);
    this.#endSample += pcm.length;
    return buffer.duration * 1000;
  }

  silence() {
    for (const source of this.#playing) source.stop();
    this.#endSample = 0;
  }
}

/** Plays a WebRTC call's sound. The browser does the buffering, so nothing is queued here. */
export class StreamSpeaker {
  // An element plays it, since that is the sound which a browser's echo canceller knows of.
  #element = new Audio();
  #context = new AudioContext();
  analyser = this.#context.createAnalyser();
  nowMs = 0;
  backlogMs = 0;

  constructor(signal) {
    this.#element.autoplay = true;
    signal.addEventListener("abort", () => {
      this.#element.srcObject = null;
      this.#context.close();
    });
  }

  playStream(stream) {
    this.#element.srcObject = stream;
    this.#context.createMediaStreamSource(stream).connect(this.analyser);
  }
}

/** Drive a <meter> from an analyser, over the last 60 dB, until `signal` aborts. */
export function showLevel(meter, analyser, signal) {
  const samples = new Float32Array(analyser.fftSize);
  const timer = setInterval(() => {
    analyser.getFloatTimeDomainData(samples);
    const peak = samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 1e-3);
    meter.value = Math.max(1 + Math.log10(peak) / 3, meter.value - 0.15);
  }, 50);
  signal.addEventListener("abort", () => {
    clearInterval(timer);
    meter.value = 0;
  });
}
