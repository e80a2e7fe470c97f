"""Real headless Chromium, whose microphone and camera play files."""

import asyncio
import contextlib
import os
import shutil
import wave

from playwright.async_api import async_playwright, expect

from tests.support.footage import saved
from tests.support.waiting import PATIENCE_S, eventually

_NAMES = "chromium", "chromium-browser", "google-chrome"
_OFFLINE = "--disable-background-networking", "--disable-component-update", "--disable-sync"
_LOOPBACK = "--allow-loopback-in-peer-connection"  # A test's gateway listens on nothing else.
# Records what the page plays, stops and captures. `seams` counts the pieces of audio that arrived
# in time, and yet were not scheduled for the sample where the previous piece ends. Of
# WebRTC it keeps the latest `peer`, and all that was `received` on a data channel.
_MEDIA_SPY = """
window.heard = { pieces: 0, peak: 0, seams: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
let endsAt = 0;
AudioBufferSourceNode.prototype.start = function (at) {
  heard.seams += this.context.currentTime < endsAt - 0.05 && Math.abs(at - endsAt) > 1e-6;
  endsAt = at + this.buffer.duration;
  heard.endsIn = () => endsAt - this.context.currentTime;
  this.addEventListener("ended", () => {
    heard.pieces += 1;
    heard.peak = this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b), heard.peak);
  });
  return start.call(this, at);
};
window.tracks = [];
const { getUserMedia } = navigator.mediaDevices ?? {};
if (getUserMedia) navigator.mediaDevices.getUserMedia = async (constraints) => {
  const stream = await getUserMedia.call(navigator.mediaDevices, constraints);
  tracks.push(...stream.getTracks());
  return stream;
};
AudioBufferSourceNode.prototype.stop = function () {
  [heard.stopped, endsAt] = [heard.stopped + 1, 0];
  return stop.call(this);
};
const { createDataChannel } = RTCPeerConnection.prototype;
window.received = [];
RTCPeerConnection.prototype.createDataChannel = function (label) {
  window.peer = this;
  const channel = createDataChannel.call(this, label);
  channel.addEventListener("message", ({ data }) => received.push(data));
  return channel;
};
"""
# Lists the visible text whose contrast is under 4.5:1, and the controls that are under 40 px high.
_FAULTS_IN_LOOKS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const behind = (node) =>
    node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  return [...document.querySelectorAll("body *")].flatMap((node) => {
    if (!node.checkVisibility()) return [];
    const name = node.outerHTML.slice(0, 80);
    const isControl = node.matches("button, input, select, nav a");
    if (isControl && node.offsetHeight < 40) return [`${node.offsetHeight} px: ${name}`];
    if (![...node.childNodes].some((child) => child.nodeValue?.trim())) return [];
    const pair = [behind(node), [...behind(node), getComputedStyle(node).color]].map(luminance);
    const ratio = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
    return ratio < 4.5 ? [`${ratio.toFixed(1)}:1: ${name}`] : [];
  });
}"""

expect.set_options(timeout=PATIENCE_S * 1000)


def find_chromium():
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    assert found, "Chromium is missing: run `make chromium`, or name it in CHROMIUM"
    return found


def microphone(path, samples, rate_hz):
    """The flag for a microphone that plays these samples, again and again."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate_hz, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return f"--use-file-for-fake-audio-capture={path}"


def camera(path, pictures):
    """The flag for a camera that shows these pictures, 30 a second."""
    path.write_bytes(b"".join(saved(picture, "JPEG") for picture in pictures))
    return f"--use-file-for-fake-video-capture={path}"


def browsing(gateway, view, *flags, **options):
    """The playground at `view`."""
    origin = gateway.url.replace("ws", "http")
    return visiting(f"{origin}/#{view}", [origin], *flags, **options)


@contextlib.asynccontextmanager
async def visiting(url, origins, *flags, allows_devices=True, **options):
    """The page at `url`. The test fails if it logs an error or asks another origin for anything."""
    permission = "--use-fake-ui-for-media-stream" if allows_devices else "--deny-permission-prompts"
    resolving = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    args = [*_OFFLINE, "--no-proxy-server", resolving, "--use-fake-device-for-media-stream"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=find_chromium(), args=[*args, _LOOPBACK, permission, *flags]
        )
        try:
            page = await browser.new_page(**options)
            page.set_default_timeout(PATIENCE_S * 1000)
            page.errors = errors = []
            page.on("console", lambda m: m.type == "error" and errors.append(m.text))
            page.on("pageerror", lambda error: errors.append(error.stack))
            page.on("request", lambda r: _is_own(r.url, origins) or errors.append(r.url))
            await page.add_init_script(_MEDIA_SPY)
            await page.goto(url)
            try:
                yield page
            except (AssertionError, TimeoutError) as failure:
                failure.add_note(f"console: {errors}\npage: {await page.inner_text('body')}")
                raise
            assert errors == []
        finally:
            await browser.close()


def part(page, name):
    return page.locator(f"[data-view]:not([hidden]) [data-part={name}]")


def notices(page):
    """The notices about calls, which are the same from every view."""
    return page.locator("[data-part=notices]")


def tab(page, view):
    return page.locator(f"nav [href='#{view}']")


async def enter(page, label, text):
    await page.get_by_label(label, exact=True).fill(text)
    await page.keyboard.press("Enter")


async def drop(page, name, content):
    """Drop a file on the view's stage."""
    transfer = await page.evaluate_handle(
        """([name, bytes]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [name, list(content)],
    )
    await part(page, "stage").dispatch_event("drop", {"dataTransfer": transfer})


async def assert_legible(page):
    """Contrast and the size of controls, in both colour schemes."""
    for scheme in "dark", "light":
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate(_FAULTS_IN_LOOKS) == []


async def holds(page, expression):
    """Waits until a JavaScript expression is true.

    Playwright's `wait_for_function` compiles code inside the page, which the page's content
    security policy forbids.
    """

    async def check():
        await asyncio.sleep(0.1)
        return await page.evaluate(expression)

    await eventually(check)


async def track_statistic(page, name):
    """One of the browser's own counts of the WebRTC audio that it has received and played."""
    stats = await page.evaluate("async () => [...(await peer.getStats()).values()]")
    return sum(each[name] for each in stats if each["type"] == "inbound-rtp")


def _is_own(url, origins):
    return url.removeprefix("blob:").startswith((*origins, "data:"))
