// The shell: signs in, then keeps the notices, the list and one route on the page.

import { daemon } from "./daemon.js";
import { fill, h, icon, show } from "./dom.js";
import { needsPerson } from "./format.js";
import { onCredentialFromAnotherTab } from "./http.js";
import { notices } from "./notices.js";
import { reviewPage } from "./review.js";
import { sessionPage } from "./session.js";
import { sidebar } from "./sidebar.js";
import { gate, signIn } from "./signin.js";
import { startPage } from "./start.js";

const UPDATE_MS = 16;
const AGE_MS = 30_000;

const top = notices(focusPage);
const list = sidebar();
const main = h("main", { tabindex: -1 });
const skip = h("button.skip", { type: "button", onclick: focusPage }, "Skip to the page");
const shell = h("div.shell", {}, list.element, main);
let page = null;
let hash = null;
let timer = 0;
await signIn();

/** On a phone, only one of the page and the list is there. */
function focusPage() {
  (main.checkVisibility() ? main : list.element).focus();
}

function route() {
  if (location.hash === "#/review") return { key: "review", open: reviewPage };
  const [, named] = location.hash.match(/^#\/sessions\/(.+)/) ?? [];
  if (!named) return { key: "start", open: startPage };
  const name = new URLSearchParams(`name=${named}`).get("name");
  const session = daemon.find(name) ?? [...daemon.archived.values()].find((each) => each.name === name);
  // It may be among the archived ones, which come last.
  if (!session && daemon.link === "connecting") return { key: "loading", open: () => ({ element: h("div") }) };
  return session ? { key: session.id, session, open: sessionPage } : { key: "missing", open: missingPage };
}

function update() {
  clearTimeout(timer);
  timer = 0;
  if (!daemon.bootId) {
    if (daemon.link !== "connecting") show(document.body, "gate", () => gate);
    return;
  }
  // Nothing is painted before the state is known, so an outage is there on first paint.
  show(document.body, "shell", () => [h("header", {}, skip, top.element), shell]);
  const { key, session, open } = route();
  const navigated = page !== null && (page.key !== key || hash !== location.hash);
  hash = location.hash;
  shell.classList.toggle("at-list", key === "start" && hash !== "#/new" && daemon.sessions.size + daemon.archived.size > 0);
  if (page?.key !== key) {
    page?.life.abort();
    const life = new AbortController();
    page = { key, life, ...open(life.signal, session) };
    fill(main, page.element);
  }
  if (navigated) focusPage();
  shell.classList.toggle("offline", !daemon.online);
  top.update();
  list.update(session?.id);
  page.update?.(session);
  const waiting = [...daemon.sessions.values()].filter(needsPerson).length;
  const outage = daemon.runtime.status !== "available" && "Runtime stopped";
  document.title = (waiting ? `(${waiting}) ` : "") + [outage, session?.name, "kandev-trio"].filter(Boolean).join(" · ");
}

function missingPage() {
  const element = h("div.gate", {},
    h("h1", {}, "No such session"),
    h("p", {}, "It may have been removed."),
    h("a.button", { href: "#/" }, icon("back"), "All sessions"));
  return { element };
}

// A timer, not an animation frame: the title must keep counting while the tab is hidden.
daemon.on("change", () => (timer ||= setTimeout(update, UPDATE_MS)));
setInterval(update, AGE_MS);
addEventListener("hashchange", async () => {
  await signIn();
  update();
});
onCredentialFromAnotherTab(() => daemon.retryNow());
daemon.stayConnected();
