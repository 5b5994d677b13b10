// Requests that wait for a person. All that a request asks is shown, and in our words what an answer means.

import { daemon } from "./daemon.js";
import { denyWithMessage } from "./denials.js";
import { diffRows, diffView } from "./diff.js";
import { arrange, h, icon, withScrollHint } from "./dom.js";
import { relative, visible } from "./format.js";
import { guarded } from "./guard.js";
import { inputOf, planView } from "./tools.js";

const QUESTIONS = {
  shell: "run a command", edit: "change a file", delete: "delete", move: "move or rename", read: "read a file", search: "search", fetch: "fetch from the web",
};
const HEADINGS = { question: "The agent asks a question", plan: "The agent asks you to approve its plan" };
const ANSWERS = new Map([["allow_once", "Allow"], ["allow_always", "Always allow"], ["reject_once", "Deny"], ["reject_always", "Always deny"]]);
const ORDER = [...ANSWERS.keys()];

export function permissionCards(act, onAsked, onAnswered) {
  let cards = new Map();
  const element = h("div.requests", { "aria-live": "polite" });

  function card(request, session) {
    const answer = (optionId, more) => act("permission.respond", { permission_id: request.permission_id, option_id: optionId, ...more });
    const isQuestion = request.payload.kind === "question";
    const options = isQuestion ? request.options : request.options.toSorted((a, b) => ORDER.indexOf(a.kind) - ORDER.indexOf(b.kind));
    const canRefuse = options.some((option) => option.kind.startsWith("reject"));
    return h("div.request", { role: "group", "aria-label": "Permission request" },
      h("h2", {}, icon("shield"), HEADINGS[request.payload.kind] ?? `The agent asks to ${QUESTIONS[request.payload.action ?? request.payload.kind] ?? "use a tool"}`),
      request.payload.truncated && h("p.request-cut", {}, "This request was too long to keep whole. It asks for more than is shown."),
      withScrollHint(h("div.request-body", { tabindex: 0 }, details(request, session.cwd))),
      h("div.request-actions", {},
        // A question's choices are equals: none is marked as the one to take.
        options.map(({ kind, name, option_id: id }) => isQuestion && kind === "allow_once"
          ? guarded("", `Answer: ${visible(name)}`, () => answer(id))
          : guarded(kind === "allow_once" ? ".primary" : "", label(kind, name), () => answer(id))),
        !canRefuse && guarded("", isQuestion ? "Decline" : "Deny", () => answer(null))),
      keepRule(request, answer),
      denyWithMessage(session.id, request, answer));
  }

  function update(session) {
    const hadFocus = element.contains(document.activeElement);
    const first = element.firstChild;
    if (session.pending_permissions.some((request) => !cards.has(request.permission_id))) onAsked();
    cards = new Map(session.pending_permissions.map((request) =>
      [request.permission_id, cards.get(request.permission_id) ?? card(request, session)]));
    arrange(element, [...cards.values()]);
    // The next request is read from its start, wherever the last one was scrolled to.
    if (element.firstChild !== first) element.parentElement.scrollTop = 0;
    // An agent that still asks is alive, even if the runtime has stopped: it is on a machine, or was kept by a reload.
    for (const each of element.querySelectorAll("button")) each.disabled = !daemon.online;
    if (!hadFocus || element.contains(document.activeElement)) return;
    if (cards.size) focus();
    else onAnswered();
  }

  const focus = () => element.querySelector(".request-body").focus({ preventScroll: true });
  return { element, update, focus };
}

/** The rule is shown whole, before its button. */
function keepRule({ suggested_rule: rule, options }, answer) {
  const once = options.find((option) => option.kind === "allow_once");
  return Boolean(rule && once) && h("div.keep-rule", {},
    h("p", {}, "Rule for this session: ", h("code", {}, visible(rule))),
    guarded("", "Allow and keep the rule", () => answer(once.option_id, { rule })));
}

/** The agent chooses the name, and could call an option that allows "Deny". */
function label(kind, name) {
  const meaning = ANSWERS.get(kind) ?? "Other";
  return visible(name.toLowerCase().startsWith(meaning.toLowerCase()) ? name : `${meaning}: ${name}`);
}

function details({ title, payload, paths = [] }, cwd) {
  const { command, url, query, description, question, path, diffs = [] } = payload;
  const changed = diffs.map((diff) => diff.path);
  const named = [...new Set([path, ...paths])].filter((each) => each && !changed.includes(each));
  const subjects = [command, url, query, description, question].filter(Boolean);
  const bareTitle = title.replace(/^`|[`…]$/g, ""); // Often it is the command, quoted or shortened.
  const titleAddsNothing = [...subjects, ...named, ...changed].some((text) => text.includes(bareTitle));
  const texts = [!titleAddsNothing && title, ...subjects, named.map((each) => relative(each, cwd)).join("\n"), inputOf(payload)];
  const parts = [
    ...texts.filter(Boolean).map((text) => h("pre", {}, visible(text))),
    planView(payload),
    ...diffs.map((diff) => [h("p.path", {}, visible(relative(diff.path, cwd))), diffView(diffRows(diff))]),
  ].filter(Boolean);
  return parts.length ? parts : h("p.cut", {}, "The agent gave no details.");
}
