// A session's report and settings, and the way to archive or remove it.

import { daemon } from "./daemon.js";
import { dialog } from "./dialog.js";
import { h, show } from "./dom.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";
import { Options } from "./options.js";
import { removal } from "./removal.js";
import { settings } from "./settings.js";

// A report reads the whole history, so a busy session gets one only this often.
const REPORT_MS = 1000;
const OPENING = 200;

export function openDetails(session, parent, pageSignal) {
  const { open, close, signal, problem } = dialog("", session.name, parent, pageSignal, () => editor.isEdited() || setup.isEdited());
  const editor = settings(session, problem);
  const setup = failedSetup(session, problem, close);
  const [facts, work] = [h("div.facts"), h("div")];
  let report = null;
  let [isStale, isLoading] = [false, false];

  async function loadReport() {
    isStale = true;
    if (isLoading) return;
    isLoading = true;
    while (isStale && daemon.online && !signal.aborted) {
      isStale = false;
      await daemon.ask("session.report", { session_id: session.id }).then((answer) => (report = answer), problem.tell);
      draw();
      await new Promise((resolve) => setTimeout(resolve, REPORT_MS));
    }
    isLoading = false;
  }

  function draw() {
    const rows = factsOf(session, report);
    show(facts, rows, () => Object.entries(rows).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]));
    show(work, report && [report.turns, report.files_changed], () => report && reportView(report, session.cwd));
  }

  function update(latest) {
    if (signal.aborted) return;
    if (latest !== session) loadReport();
    session = latest;
    editor.update(session);
    setup.update(session);
    draw();
  }

  open(
    h("div.dialog-body", { tabindex: 0 },
      setup.element,
      h("dl", {}, facts, !session.archived && editor.policyRow),
      !session.archived && editor.element,
      work),
    problem.element,
    removal(session, problem));
  // Files and branches also change behind the daemon's back, while the person is in another window.
  addEventListener("focus", loadReport, { signal });
  daemon.on("open", loadReport, signal);
  draw();
  loadReport();
  return { update };
}

function failedSetup(session, problem, close) {
  let stored = null;
  const options = new Options(["setup"]);
  const resume = guarded(".primary", "Resume with it", async () => {
    problem.clear();
    await daemon.ask("session.resume", { session_id: session.id, setup: options.texts.setup.toWellFormed() }).then(close, problem.tell);
  });
  const element = h("div.option-rows.panel.setup", {}, h("p", {}, "The setup has failed."), options.row("", ["setup"]), resume);
  const isEdited = () => stored !== null && options.texts.setup !== stored;

  function update({ last_agent_error: error, pending_setup: command }) {
    if (!isEdited()) options.set("setup", command ?? "");
    stored = error?.code === "setup_failed" ? command : null;
    element.hidden = stored === null;
  }

  update(session);
  return { element, update, isEdited };
}

const opening = (text) => (text.length > OPENING ? `${text.slice(0, OPENING)}…` : text);

function factsOf(session, report) {
  return {
    State: format.status(session).label,
    Agent: [session.command?.join(" ") ?? session.agent, session.model, session.mode].filter(Boolean).join(" · "),
    Instructions: session.instructions && format.visible(opening(session.instructions)),
    Machine: session.machine,
    Sandbox: session.sandbox && "Yes",
    "Blocked hosts": format.visible(report?.blocked_hosts.map(({ host }) => host).join(", ") ?? ""),
    "Job waits for": session.waiting_reason && format.visible(session.waiting_reason),
    Warning: report?.agent_may_work_until &&
      `Its agent may work on until the lease ends, at ${format.clock(report.agent_may_work_until)}: the machine was unreachable.`,
    Folder: format.visible(session.cwd),
    "Worktree of": session.origin,
    Branch: report?.session.branch,
    Target: session.target && `${session.target}${session.auto_merge ? " (merged automatically)" : ""}`,
    Check: session.check && format.visible(opening(session.check)),
    Created: format.clock(session.created_at),
    "Created by": session.created_by,
    Tokens: format.tokens(session.usage),
    Cost: format.cost(session.usage),
    Plan: format.planUse(session.plan),
    Id: session.id,
  };
}

function reportView({ turns, turn_count: total, files_changed: files }, cwd) {
  return [
    files.length > 0 && [
      h("h3", {}, `${format.count(files.length, "file")} changed`),
      h("ul.files", {}, files.map((path) => h("li", {}, format.relative(path, cwd)))),
    ],
    total > 0 && [
      h("h3", {}, total > turns.length ? `The latest ${turns.length} of ${total} turns` : format.count(total, "turn")),
      h("ul.turns", {}, turns.toReversed().map((turn) => {
        const { label } = turn.outcome ? format.outcome(turn) : { label: turn.started_at ? "Running" : "Queued" };
        const facts = [label, format.between(turn.started_at, turn.ended_at), format.cost(turn.usage)];
        return h("li", {}, h("span.clip", { title: format.topic(turn) }, format.topic(turn)), h(`span${format.alarms(turn) ? ".tone-failed" : ""}`, {}, facts.filter(Boolean).join(" · ")));
      })),
    ],
  ];
}
