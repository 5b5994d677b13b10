// Tool calls: one line that says what was done, and under it the command, output or diff.

import { verdict } from "./answers.js";
import { diffRows, diffSize, diffView } from "./diff.js";
import { button, h, icon, refill, show } from "./dom.js";
import { count, relative, visible } from "./format.js";
import { markdownIn } from "./markdown.js";
import { coloured, terminal } from "./terminal.js";

const OUTPUT_LINES = 8;
const OUTPUT_CHARACTERS = 1500;
const DIFF_ROWS = 24;
const SHORT_COMMAND = 60;
const LONGEST_SUBJECT = 500;
const STATUS_ICONS = { completed: "check", failed: "cross", cancelled: "dash", in_progress: "spinner" };
const EDITS = { delete: "Delete", move: "Move" };

const isLong = (subject) => subject.length > SHORT_COMMAND || subject.includes("\n");
const asText = (value) => (typeof value === "string" ? value : value === null ? "" : JSON.stringify(value, null, 2));

/** A verb and its object. */
export function describe(title, payload, cwd) {
  const path = payload?.path && relative(payload.path, cwd);
  const [verb, subject] = {
    shell: ["Run", payload?.command],
    read: ["Read", path],
    edit: [EDITS[payload?.action] ?? "Edit", payload?.diffs?.length ? path ?? relative(payload.diffs[0].path, cwd) : payload?.action && path],
    search: ["Search", payload?.query],
    fetch: ["Fetch", payload?.url ?? payload?.query],
    subagent: ["Subagent", payload?.description],
    question: ["Question", payload?.question],
  }[payload?.kind] ?? [];
  return subject ? { verb, subject: visible(subject) } : { verb: visible(title || "Tool call") };
}

/** A short subject wraps. A long one is clipped, until its call is opened. */
export function heading({ verb, subject }) {
  if (!subject) return h("span.clip", {}, verb);
  const start = subject.length > LONGEST_SUBJECT ? `${subject.slice(0, LONGEST_SUBJECT)}…` : subject;
  return [h("span.verb", {}, verb), h(`span.subject${isLong(subject) ? ".clip" : ""}`, {}, start)];
}

/** What went into a call besides its heading: a subagent's prompt, or an unknown tool's input. */
export function inputOf(payload) {
  return asText(payload.prompt ?? payload.input ?? payload.details ?? null);
}

/** A plan is Markdown, and as hostile as any other from an agent. */
export function planView({ plan }) {
  if (!plan) return null;
  const element = h("div.prose.proposal");
  markdownIn(element)(visible(plan));
  return element;
}

const cutNote = (payload) => payload.truncated && h("p.cut", {}, "This was too long to keep whole, and has been cut.");

export function toolView(item, { cwd }) {
  const summary = h("summary", { onclick: () => (item.open = !element.open) });
  const body = h("div.tool-body");
  const element = h("details.tool", { ontoggle: drawBody }, summary, body);

  function drawBody() {
    if (!element.open) return;
    show(body, [item.version, item.whole], () => toolBody(item, cwd, showAll), refill);
  }

  function showAll() {
    item.whole = true;
    drawBody();
    summary.focus({ preventScroll: true });
  }

  function draw() {
    const { title, status, payload, refusal, verb, result } = item;
    const exit = payload?.exit_status;
    // An agent may run a command although it was denied one side of it.
    const refused = refusal && status !== "completed";
    const failed = !refused && (status === "failed" || exit);
    refill(summary,
      h(`span.tool-status${failed ? ".tone-failed" : ""}`, { role: "img", "aria-label": refused ? "not allowed" : (status ?? "running").replace("_", " ") },
        icon(refused ? "shield" : failed ? "cross" : STATUS_ICONS[status] ?? "circle")),
      heading({ ...describe(title, payload, cwd), ...(verb && { verb }) }),
      h("span.tool-result", {}, payload?.diffs?.length > 0 && diffSize(payload.diffs), Boolean(exit) && `exit ${exit}`, result),
      refusal && h("span.refusal", {}, verdict(refusal)),
      icon("chevron"));
    // The output of a call that failed or was blocked is its reason.
    const hasNews = (payload?.kind === "shell" || status === "failed") && Boolean(payload?.output || item.appended);
    element.open = item.open ?? (hasNews || (payload?.diffs?.length > 0 && status !== "pending" && !refused));
    drawBody();
  }

  return { element, draw };
}

function toolBody({ payload, appended, whole, refusal }, cwd, showAll) {
  const more = (label) => button(".more", label, showAll);
  const text = (selector, all, fromEnd, slice = (from, to) => all.slice(from, to)) => {
    if (!all) return null;
    const lines = all.split("\n");
    const part = fromEnd
      ? lines.slice(-OUTPUT_LINES).join("\n").slice(-OUTPUT_CHARACTERS)
      : lines.slice(0, OUTPUT_LINES).join("\n").slice(0, OUTPUT_CHARACTERS);
    if (whole || part === all) return h(selector, {}, slice(0, all.length));
    const from = fromEnd ? all.length - part.length : 0;
    const parts = [h(selector, {}, slice(from, from + part.length)), more(lines.length > OUTPUT_LINES ? `Show all ${count(lines.length, "line")}` : "Show all")];
    return fromEnd ? parts.reverse() : parts;
  };
  const { command = "", diffs = [], output = "", kind } = payload ?? {};
  const screen = terminal(asText(output) + appended);
  const parts = [
    (isLong(visible(command)) || (command && refusal && !screen.text)) && text("pre.command", visible(command)),
    payload && planView(payload),
    payload && text("pre.input", inputOf(payload)),
    ...diffs.map((diff) => {
      const rows = diffRows(diff);
      return [
        diffs.length > 1 && h("p.path", {}, relative(diff.path, cwd)),
        diffView(whole ? rows : rows.slice(0, DIFF_ROWS)),
        !whole && rows.length > DIFF_ROWS && more("Show the whole diff"),
      ];
    }),
    text("pre.output", screen.text, kind === "shell", (from, to) => coloured(screen, from, to)),
    payload && cutNote(payload),
  ].filter(Boolean);
  return parts.length ? parts : h("p.cut", {}, "No output.");
}
