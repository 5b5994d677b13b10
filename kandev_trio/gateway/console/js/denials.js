// "Deny with a message". What is typed outlives its page and its request, until it has arrived or is given back.

import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import { randomHex } from "./draft.js";
import { guarded } from "./guard.js";
import { tabStore } from "./storage.js";

/** `{message, request_id}` by permission id. Only a message that has been sent has a `request_id`. */
const typedIn = (sessionId) => JSON.parse(tabStore.get(`denials.${sessionId}`)) ?? {};
const keep = (sessionId, id, denial) => tabStore.set(`denials.${sessionId}`, JSON.stringify({ ...typedIn(sessionId), [id]: denial }));

export function denyWithMessage(sessionId, { permission_id: id, options }, answer) {
  const optionId = options.find((option) => option.kind === "reject_once")?.option_id ?? null;
  const text = h("textarea", {
    rows: 2, required: true, "aria-label": "Message", placeholder: "What should the agent do instead?",
    oninput: () => keep(sessionId, id, { message: text.value.toWellFormed() }),
  }, typedIn(sessionId)[id]?.message);

  async function send() {
    text.value = text.value.trim();
    if (!text.reportValidity()) return;
    const denial = { request_id: randomHex(16), ...typedIn(sessionId)[id], message: text.value.toWellFormed() };
    keep(sessionId, id, denial);
    if (await answer(optionId, denial)) keep(sessionId, id, undefined);
  }

  return h("details.options.feedback", { open: Boolean(text.value), ontoggle: ({ target }) => target.open && text.focus() },
    h("summary", {}, icon("chevron"), "Deny with a message"),
    h("div.option-rows", {}, text, guarded("", "Deny and send", send, { title: "Interrupts the turn, and gives the agent your message" })));
}

/** Call `giveBack` with each message whose request has gone without it, unless the page has gone too. */
export async function settleDenials(session, signal, giveBack) {
  for (const [id, denial] of Object.entries(typedIn(session.id))) {
    if (session.pending_permissions.some((request) => request.permission_id === id)) continue;
    const fate = denial.request_id ? await fateOf({ session_id: session.id, permission_id: id, option_id: null, ...denial }) : "unsent";
    if (!fate || signal.aborted || !typedIn(session.id)[id]) continue;
    keep(session.id, id, undefined);
    if (fate === "unsent" && denial.message.trim()) giveBack(denial.message.trim());
  }
}

/** Its answer may have been lost, but a repeat succeeds only if it had arrived. Null if the daemon cannot say now. */
const fateOf = (denial) =>
  daemon.ask("permission.respond", denial).then(() => "arrived", ({ code }) => (code === "invalid_request" ? "unsent" : null));
