// Requests that wait for a person. A command or a diff is never shortened here.

import { daemon } from "./daemon.js";
import { diffRows, diffView } from "./diff.js";
import { arrange, button, h, icon } from "./dom.js";
import { relative, visible } from "./format.js";
import { cutNote, describe, inputOf } from "./tools.js";

const QUESTIONS = { shell: "run a command", edit: "change a file", read: "read a file", search: "search", fetch: "fetch from the web" };
const ORDER = ["allow_once", "allow_always", "reject_once", "reject_always"];

export function permissionCards(act, onAnswered) {
  let cards = new Map();
  const element = h("div.requests", { "aria-live": "polite" });

  function card(request, session) {
    const answer = (event, optionId) => {
      // The second half of a double click would land on the next request, unread.
      if (event.detail < 2) act("permission.respond", { permission_id: request.permission_id, option_id: optionId });
    };
    const options = request.options.toSorted((a, b) => ORDER.indexOf(a.kind) - ORDER.indexOf(b.kind));
    const canRefuse = options.some((option) => option.kind.startsWith("reject"));
    return h("div.request", { role: "group", "aria-label": "Permission request" },
      h("h2", {}, icon("shield"), `The agent asks to ${QUESTIONS[request.payload.kind] ?? "use a tool"}`),
      h("div.request-body", { tabindex: 0 }, details(request, session.cwd), cutNote(request.payload)),
      h("div.request-actions", {},
        options.map(({ kind, name, option_id: id }) =>
          button(kind === "allow_once" ? ".primary" : "", name || kind, (event) => answer(event, id), { title: kind.replace("_", " ") })),
        !canRefuse && button("", "Deny", (event) => answer(event, null))));
  }

  function update(session) {
    const hadFocus = element.contains(document.activeElement);
    cards = new Map(session.pending_permissions.map((request) =>
      [request.permission_id, cards.get(request.permission_id) ?? card(request, session)]));
    arrange(element, [...cards.values()]);
    for (const each of element.querySelectorAll("button")) each.disabled = !daemon.canRunAgents;
    if (!hadFocus || element.contains(document.activeElement)) return;
    if (cards.size) element.querySelector(".request-body").focus();
    else onAnswered();
  }

  return { element, update };
}

function details({ title, payload }, cwd) {
  if (payload.diffs?.length) {
    return payload.diffs.map((diff) => [h("p.path", {}, visible(relative(diff.path, cwd))), diffView(diffRows(diff))]);
  }
  const { verb, subject } = describe(title, payload, cwd);
  const where = payload.kind === "search" && subject && payload.path && `in ${payload.path}`;
  return [subject ?? verb, where, inputOf(payload)].filter(Boolean).map((text) => h("pre", {}, visible(text)));
}
