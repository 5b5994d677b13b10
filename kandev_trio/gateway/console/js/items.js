// How each item of the timeline looks.

import { sentence } from "./advice.js";
import { verdict } from "./answers.js";
import { blockedHost } from "./blocked.js";
import { fill, h, icon, refill, withCode } from "./dom.js";
import * as format from "./format.js";
import { link, markdownIn } from "./markdown.js";
import { sourceOf } from "./pieces.js";
import { coloured, terminal } from "./terminal.js";
import { piecesOf } from "./timeline.js";
import { describe, heading, toolView } from "./tools.js";

const LONG_PROMPT = 2000;
const PLAN_ICONS = { completed: "done", in_progress: "clock" };

/** `{element, update}`. An update draws only if the item has changed. */
export function itemView(item, context) {
  const { element, draw } = VIEWS[item.kind](item, context);
  let version = null;
  return {
    element,
    update() {
      // The end of a message may define a link that its start uses.
      const latest = `${item.version} ${piecesOf.get(item)?.length} ${piecesOf.get(item)?.at(-1).version}`;
      if (version !== latest) draw();
      version = latest;
    },
  };
}

const simple = (selector, render) => (item, context) => {
  const element = h(selector);
  return { element, draw: () => fill(element, render(item, context)) };
};

const VIEWS = {
  tool: toolView,

  check(item, context) {
    const view = toolView(item, context);
    function draw() {
      Object.assign(item, asToolCall(item));
      view.draw();
    }
    return { element: view.element, draw };
  },

  message(item, context) {
    const element = h(`div.message.prose${item.continued ? ".continued" : ""}`);
    return { element, draw: pieceIn(element, item, context) };
  },

  thought(item, context) {
    const [preview, body] = [h("span.clip"), h("div.prose")];
    const summary = h("summary", {}, icon("chevron"), h("span.verb", {}, "Thought"), preview);
    const element = h("details.thought", { open: item.open, ontoggle: draw }, summary, body);
    const render = pieceIn(body, item, context);
    function draw() {
      item.open = element.open;
      preview.textContent = item.text.slice(0, 200).replaceAll("**", "");
      if (item.open) render();
    }
    return { element, draw };
  },

  prompt: simple("div.prompt", ({ queued, sent }) =>
    queued && promptBubble(queued, !sent && "Not sent ·", h("time", { datetime: queued.at }, format.clock(queued.at)))),

  plan: simple("div.plan", ({ entries }) => [h("p.plan-title", {}, "Plan", h("span", {}, planProgress(entries))), planList(entries)]),

  permission: simple("div.line", (item, { cwd }) => {
    if (!item.request || !item.answer || item.shownOnTool) return null;
    const { verb, subject } = describe(item.request.title, item.request.payload, cwd);
    return [icon("shield"), heading({ verb: verdict(item), subject: subject ?? verb })];
  }),

  end: simple("div.end", ({ event, startedAt }) => {
    const { label, icon: symbol } = format.outcome(event);
    const facts = [label, format.between(startedAt, event.at), !event.error && format.reason(event.reason)];
    return [
      h(`p.end-line${format.alarms(event) ? ".tone-failed" : ""}`, {}, icon(symbol), h("span", {}, facts.filter(Boolean).join(" · "))),
      event.error && h("pre.end-error", {}, withOutput(event.error.message)),
    ];
  }),

  note: simple("div.line", ({ event }) => {
    if (event.code === "setup") {
      return [icon("branch"), h("span.verb", {}, "Setup"), h("span.subject", {}, format.visible(event.detail ?? event.message))];
    }
    if (event.type === "agent.started") {
      return [icon("circle"), h("span", {}, format.visible(`The agent runs on ${event.host}${event.job_id ? `, as job ${event.job_id}` : ""}.`))];
    }
    if (event.code === "invalid_output") {
      return [icon("cross"), h("span", {}, `The output is invalid: ${format.visible(event.detail ?? event.message)}`)];
    }
    if (event.code === "host_blocked") return blockedHost(event);
    if (event.type === "agent.notice") return [icon(event.code === "merge" ? "branch" : "error"), h("span.plain", {}, withCode(sentence(event.message)))];
    if (event.type === "agent.failed") return [icon("error"), h("span", {}, `The idle agent ended: ${event.error.message}`)];
    const during = event.title ? `, during “${event.title}”` : "";
    return [icon("clock"), h("span", {}, `No word from the agent for ${format.duration(event.seconds)}${during}.`)];
  }),

  content: simple("div.line", ({ content }) => {
    const uri = content.uri ?? content.resource?.uri;
    const label = [content.type, content.mimeType, content.name ?? uri].filter((part) => typeof part === "string").join(" · ");
    return [icon("folder"), h("span", {}, "Attached: ", (typeof uri === "string" && link(uri, label)) || label)];
  }),
};

/** Returns a function that shows this piece of a message. Until the message's start is loaded, that is as plain text. */
function pieceIn(element, item, context) {
  const render = markdownIn(element);
  let shown = null;
  return () => {
    if (context.isProvisional) return refill(element, h("div.plain", {}, item.text));
    const source = sourceOf(item, piecesOf.get(item));
    if (source === shown) return;
    render((shown = source));
    for (const reopened of [...element.querySelectorAll("li")].slice(0, item.depth)) reopened.className = "reopened";
  };
}

/** Words of ours that may end with what a command printed. */
function withOutput(text) {
  const screen = terminal(text);
  return coloured(screen, 0, screen.text.length);
}

/** A check is drawn as a command is. */
function asToolCall({ started, ended }) {
  const { exit_status: exit, output } = ended ?? {};
  return {
    verb: started?.attempt > 1 ? `Check ${started.attempt}` : "Check",
    title: "Check",
    status: !ended ? "in_progress" : exit === 0 ? "completed" : "failed",
    result: exit === 0 ? "passed" : exit === null && "did not finish",
    payload: { kind: "shell", command: started?.command, exit_status: exit, output },
    appended: "",
  };
}

export function promptBubble(turn, ...caption) {
  const { prompt, cause, attachments = [] } = turn;
  const purpose = format.ours(turn);
  if (purpose) {
    const task = cause === "resume" && turn.task && h("span.clip", {}, `· ${turn.task}`);
    const summary = h("summary", {}, icon("chevron"), h("span", {}, purpose), task);
    return [h("details.continuation", {}, summary, h("p.plain", {}, withOutput(prompt))), h("div.caption", {}, caption)];
  }
  if (cause === "feedback") caption.unshift("Interruption · ");
  const rest = prompt.slice(LONG_PROMPT);
  // A prompt may be megabytes long, and a closed <details> costs no layout.
  const bubble = h("div.bubble", {},
    prompt.slice(0, LONG_PROMPT),
    rest && h("details", {}, h("summary", {}, `${format.count(rest.length, "more character")}`), rest),
    attachments.map((uri) => h("div.attachment", {}, `Attached: ${format.folderName(uri)}`)));
  return [bubble, h("div.caption", {}, caption)];
}

export function planProgress(entries) {
  return `${entries.filter((entry) => entry.status === "completed").length} of ${entries.length} done`;
}

export function planList(entries) {
  return h("ul.steps", {}, entries.map(({ content, status }) =>
    h("li", { "data-status": status },
      h("span", { role: "img", "aria-label": status.replace("_", " ") || "pending" }, icon(PLAN_ICONS[status] ?? "circle")),
      h("span", {}, content))));
}
