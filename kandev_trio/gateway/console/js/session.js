// One session: its heading, its transcript, and under that whatever needs the person.

import { problemLine } from "./advice.js";
import { interruption } from "./banner.js";
import { hasChanges, openChanges } from "./changes.js";
import { composer } from "./composer.js";
import { daemon } from "./daemon.js";
import { settleDenials } from "./denials.js";
import { openDetails } from "./details.js";
import { button, compactButton, h, icon, show, withScrollHint } from "./dom.js";
import { Feed } from "./feed.js";
import * as format from "./format.js";
import { planList, planProgress } from "./items.js";
import { permissionCards } from "./permissions.js";
import { Scroller } from "./scroller.js";
import { upcoming } from "./upcoming.js";

const EVENTS_SEARCHED_FOR_PLAN = 10_000;

export function sessionPage(signal, session) {
  const problem = problemLine(signal);
  let dialog = null;

  /** Return whether it was done; if not, the page says why. */
  async function attempt(request) {
    problem.clear();
    try {
      await request;
      return true;
    } catch (error) {
      problem.tell(error);
      return false;
    }
  }

  const act = (action, payload) => attempt(daemon.ask(action, { session_id: session.id, ...payload }));
  const box = composer(session.id, signal, act, onSend);
  const foot = upcoming(act, box.focus);
  const feed = new Feed(session.id, signal, onEvents);
  // A worktree's folder on a machine is known only from its first turn on.
  const context = { get cwd() { return session.cwd; }, get isProvisional() { return Boolean(feed.timeline.provisional); } };
  const scroller = new Scroller(feed, context, foot.element, signal);
  const requests = permissionCards(act, problem.clearTooLate, box.focus);
  const skip = button(".skip", "Skip to the request", requests.focus);
  const [title, facts, banner] = [h("div.session-title"), h("div.session-facts"), h("div", { "aria-live": "polite", tabindex: -1 })];
  const [planSummary, planBody] = [h("summary"), h("div")];
  const plan = h("details.pinned-plan", { hidden: true }, planSummary, planBody);
  const details = button("", "Details", () => (dialog = openDetails(session, element, signal)));
  const changes = compactButton("", "Changes", "branch", () => openChanges(session, element, signal));
  const element = h("div.session", {}, skip,
    h("header.session-head", {},
      h("a.back", { href: "#/", "aria-label": "All sessions" }, icon("back")),
      h("div.session-heading", {}, title, facts),
      changes, details),
    scroller.element,
    h("div.dock", {}, h("div.column", {},
      withScrollHint(h("div.asks", {}, plan, requests.element, banner)), problem.element, box.elements)));

  function onEvents() {
    scroller.holdThrough(drawProgress);
    // A long turn may have set out its plan before the part that was loaded first.
    const { plan: found, firstSeq, lastSeq } = feed.timeline;
    if (session.state === "running" && !found && lastSeq - firstSeq < EVENTS_SEARCHED_FOR_PLAN) feed.loadEarlier();
  }

  function drawProgress() {
    foot.update(session, feed.timeline);
    const { entries = [], turnId } = feed.timeline?.plan ?? {};
    const step = entries.find((entry) => entry.status === "in_progress") ?? entries.find((entry) => entry.status !== "completed");
    plan.hidden = !step || turnId !== session.open_turns[0];
    if (plan.hidden) return;
    show(planSummary, entries, () => [icon("chevron"), h("span.verb", {}, "Plan"), h("span.clip", {}, step.content), h("span.tool-result", {}, planProgress(entries))]);
    show(planBody, entries, () => planList(entries));
  }

  function keepMessage(text) {
    const gone = "The request that you were answering no longer waits.";
    if (box.add(text)) problem.tell({ reason: "given_back", message: `${gone} Your message is in the prompt box.` });
    else problem.tell({ message: `${gone} Your message was:\n${text}` }); // Its only copy, which the next request must not clear.
  }

  function onSend(sending) {
    scroller.followEnd();
    attempt(sending);
  }

  function resume({ next_step: step }) {
    scroller.followEnd();
    return act("session.resume", { fresh: step === "resume_fresh" });
  }

  function drawBanner() {
    const hadFocus = banner.contains(document.activeElement);
    const { state, attention, next_step: step, archived, last_agent_error: error, unsent, unfinished, cancelled, caps_reached: caps } = session;
    const shown = state === "running" ? unfinished : [state, attention, step, archived, error, unsent, unfinished, cancelled, caps, daemon.online, daemon.canRunAgents];
    show(banner, shown, () => interruption(session, { attempt, resume, giveUp: () => act("session.cancel") }));
    if (hadFocus && !(banner.firstChild && banner.contains(document.activeElement))) box.focus();
  }

  function update(latest) {
    session = latest;
    scroller.holdThrough(draw);
    if (daemon.online) settleDenials(session, signal, keepMessage);
  }

  function draw() {
    const status = format.status(session);
    show(title, [status, session.title], () => [
      h("h1.clip", {}, session.name),
      h(`span.pill.tone-${status.tone}`, {}, icon(status.icon), status.label),
      session.title && h("span.topic.clip", {}, session.title),
    ]);
    show(facts, [session.usage, session.model, session.origin, session.cwd], () => [
      h("span", {}, session.agent, format.onMachine(session), session.model && ` · ${session.model}`),
      h("span.shrinks", { title: session.cwd }, icon("folder"), h("span.clip.folder", {}, h("bdi", {}, session.origin ?? session.cwd))),
      // Not the branch's name: the agent may have switched, and only the details ask git.
      session.origin && h("span.in-worktree", {}, icon("branch"), "worktree"),
      session.usage.cost !== null && h("span", {}, format.cost(session.usage)),
    ]);
    changes.hidden = !hasChanges(session);
    drawBanner();
    dialog?.update(session);
    requests.update(session);
    box.update(session);
    skip.hidden = !session.pending_permissions.length;
    drawProgress();
  }

  return { element, update };
}
