// Plays a fragmented MP4 while it arrives, close behind its newest chunk.

const TYPE = 'video/mp4; codecs="avc1.42E01E"';
const KEPT_S = 20;
const Source = globalThis.MediaSource ?? globalThis.ManagedMediaSource; // The latter on iPhones.

export const canPlay = Boolean(Source?.isTypeSupported(TYPE));

/** Returns a function that takes the next chunk. Playback skips ahead when over `maxLagS` behind. */
export function startPlayer(video, maxLagS, signal) {
  const source = new Source();
  const waiting = [];
  let buffer = null;

  function feed() {
    if (!buffer || buffer.updating || signal.aborted || source.readyState !== "open") return;
    if (buffer.buffered.length) {
      const [start, end] = [
        buffer.buffered.start(0),
        buffer.buffered.end(buffer.buffered.length - 1),
      ];
      if (end - video.currentTime > maxLagS) video.currentTime = end - maxLagS / 3;
      if (video.paused) video.play().catch(() => {}); // A hidden tab may refuse; the next chunk asks again.
      if (end - start > 2 * (KEPT_S + maxLagS)) return buffer.remove(0, end - KEPT_S - maxLagS);
    }
    if (waiting.length) buffer.appendBuffer(waiting.shift());
  }

  const opened = () => {
    URL.revokeObjectURL(video.src);
    buffer = source.addSourceBuffer(TYPE);
    buffer.addEventListener("updateend", feed);
    feed();
  };
  source.addEventListener("sourceopen", opened, { once: true, signal });
  video.disableRemotePlayback = true; // Or a ManagedMediaSource never opens.
  video.src = URL.createObjectURL(source);
  return (chunk) => {
    waiting.push(chunk);
    feed();
  };
}
