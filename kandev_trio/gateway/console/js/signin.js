// Trades a link's ticket for the credential, and says what to do if there is neither.

import { command, sentence } from "./advice.js";
import { daemon } from "./daemon.js";
import { h, show } from "./dom.js";
import { ApiError, http } from "./http.js";
import { announce } from "./notices.js";
import { browserStore, tabStore } from "./storage.js";

const RETRY_MS = 1000;

/** The whole page, for a browser that has never been let in. */
export const gate = h("main.gate");
const [heading, advice] = [h("h1"), h("p", { role: "status" })];
gate.append(h("img", { src: "console/icon.svg", alt: "" }), heading, advice);
let refusal = null;
let notice = null;
let timer = 0;
/** As `daemon.link`, and null until the page has begun to connect. */
let link = null;

/** Call it whenever the URL has changed. */
export async function signIn() {
  const ticket = location.hash.match(/^#ticket=(.*)/)?.[1];
  if (ticket === undefined) {
    tabStore.set("route", location.hash);
  } else {
    tabStore.set("ticket", ticket);
    // A tab that signs in again stays where it was.
    history.replaceState(null, "", location.pathname + (tabStore.get("route") ?? ""));
  }
  if (ticket !== undefined || link === null) await redeem();
}

/** The ticket is kept until the daemon has answered, through a refresh too. */
async function redeem() {
  clearTimeout(timer);
  const ticket = tabStore.get("ticket");
  if (ticket === null) return;
  notice?.remove();
  try {
    browserStore.set("token", (await http("POST", "console/credential", ticket)).token);
    refusal = null;
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (error.code === "lost") {
      timer = setTimeout(redeem, RETRY_MS);
      return draw();
    }
    refusal = error;
    await learnHome();
    notice = announce("The link was refused.", whyRefused());
  }
  if (tabStore.get("ticket") === ticket) tabStore.remove("ticket");
  daemon.retryNow();
  draw();
}

/** The daemon on this port may have another home than the one that this browser last knew. */
async function learnHome() {
  const { home } = await http("GET", "console/home").catch(() => ({}));
  if (home !== undefined) browserStore.set("home", home);
}

function whyRefused() {
  if (refusal.code === "unauthorized") return ["That link has been used or has expired: each works once. Run ", command("open"), " for a new link."];
  return [`${sentence(refusal.message)}. For a link that any browser may use, run `, command("open", "--print"), "."];
}

function draw() {
  const isLost = daemon.link === "lost" || tabStore.get("ticket") !== null;
  heading.textContent = isLost ? "Connection lost" : "Sign in from your terminal";
  show(advice, [isLost, refusal?.code, daemon.home], () => {
    if (isLost) return "The daemon does not answer. Reconnecting…";
    return refusal ? whyRefused() : ["This browser has no valid credential. Run ", command("open"), " for a new link."];
  });
}

daemon.on("change", async () => {
  if (link === daemon.link) return;
  link = daemon.link;
  if (link === "signed-out") await learnHome();
  draw();
});
