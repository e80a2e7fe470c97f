// The page: its tabs, the key, and a look at the gateway each second.

import { access } from "./access.js";
import { request } from "./client.js";
import { followEnd, partsOf, setText } from "./dom.js";
import * as fleet from "./fleet.js";
import * as steer from "./steer.js";
import * as talk from "./talk.js";
import * as watch from "./watch.js";

const POLL_MS = 1000;
const AWAY = "The gateway is not answering. This page keeps trying.";
const NO_REDIS = "The gateway has lost Redis. Calls are paused, and go on when it is back.";

const views = [...document.querySelectorAll("[data-view]")];
const parts = partsOf(document.querySelector("header"));

function showView() {
  const shown = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  for (const view of views) {
    view.hidden = view !== shown;
    document.querySelector(`nav [href="#${view.dataset.view}"]`).ariaCurrent = view.hidden
      ? null
      : "page";
  }
}

function complaintAboutAccess() {
  if (access.role !== "none") return "";
  return access.key
    ? "The gateway did not accept that key. Check it, and enter it again."
    : "This gateway needs a key: an API key, or the operator's token.";
}

async function look(key) {
  try {
    await access.check(key);
    parts.login.hidden = access.role === "operator" && !access.key;
    setText(parts.who, access.key && access.role !== "none" ? access.tenant || access.role : "");
    setText(parts.banner, complaintAboutAccess());
    const { data: models } = await request("/v1/models");
    for (const view of [talk, watch, steer]) view.offer(models);
    await fleet.refresh();
  } catch (problem) {
    if (!problem.code) throw problem;
    setText(
      parts.banner,
      { connection_lost: AWAY, redis_unavailable: NO_REDIS }[problem.code] ?? "",
    );
  }
}

let entered; // A key that has been typed, and not yet checked.
let wake = () => {};

parts.login.addEventListener("submit", (event) => {
  event.preventDefault();
  entered = parts.key.value.trim();
  parts.key.value = "";
  wake();
});
addEventListener("hashchange", () => {
  showView();
  wake();
});

document.querySelectorAll(".log").forEach(followEnd);
showView();
for (;;) {
  const key = entered;
  entered = undefined;
  if (!document.hidden) await look(key).catch(reportError);
  if (entered === undefined) await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
}
