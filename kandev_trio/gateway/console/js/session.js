// One session: its heading, its transcript, and under that whatever needs the person.

import { composer } from "./composer.js";
import { daemon } from "./daemon.js";
import { openDetails } from "./details.js";
import { button, fill, h, icon, show, withCode } from "./dom.js";
import { Feed } from "./feed.js";
import * as format from "./format.js";
import { planList, planProgress } from "./items.js";
import { permissionCards } from "./permissions.js";
import { Scroller } from "./scroller.js";
import { upcoming } from "./upcoming.js";

const EVENTS_SEARCHED_FOR_PLAN = 10_000;
const NEED_A_FRESH_START = ["resume_failed", "context_overflow"];

export function sessionPage(signal, session) {
  const problem = h("p.problem", { "aria-live": "assertive" });

  /** Do something to this session. Return whether it was done; if not, the page says why. */
  async function act(action, payload) {
    fill(problem);
    try {
      await daemon.ask(action, { session_id: session.id, ...payload });
      return true;
    } catch (error) {
      fill(problem, withCode(error.message), error.code === "lost" && " Check whether it arrived before you try again.");
      return false;
    }
  }

  const foot = upcoming(act);
  const feed = new Feed(session.id, signal, onEvents);
  const scroller = new Scroller(feed, { cwd: session.cwd }, foot.element, signal);
  const box = composer(session.id, act, () => scroller.followEnd());
  const requests = permissionCards(act, box.focus);
  const [title, facts, banner] = [h("div.session-title"), h("div.session-facts"), h("div", { "aria-live": "polite" })];
  const [planSummary, planBody] = [h("summary"), h("div")];
  const plan = h("details.pinned-plan", { hidden: true }, planSummary, planBody);
  const details = button("", "Details", () => openDetails(session, element));
  const element = h("div.session", {},
    h("header.session-head", {},
      h("a.back", { href: "#/", "aria-label": "All sessions" }, icon("back")),
      h("div.session-heading", {}, title, facts),
      details),
    scroller.element,
    h("div.dock", {}, h("div.column", {}, plan, requests.element, banner, problem, box.element)));

  function onEvents() {
    scroller.refresh();
    foot.update(session, feed.timeline);
    drawPlan();
    // A long turn may have set out its plan before the part that was loaded first.
    const { plan: found, firstSeq, lastSeq } = feed.timeline;
    if (session.state === "running" && !found && lastSeq - firstSeq < EVENTS_SEARCHED_FOR_PLAN) feed.loadEarlier();
  }

  function drawPlan() {
    const { entries = [], turnId } = feed.timeline?.plan ?? {};
    const step = entries.find((entry) => entry.status === "in_progress") ?? entries.find((entry) => entry.status !== "completed");
    plan.hidden = !step || turnId !== session.open_turns[0];
    if (plan.hidden) return;
    show(planSummary, entries, () => [icon("chevron"), h("span.verb", {}, "Plan"), h("span.clip", {}, step.content), h("span.tool-result", {}, planProgress(entries))]);
    show(planBody, entries, () => planList(entries));
  }

  async function resume(fresh) {
    if (await act("session.resume", { fresh })) scroller.followEnd();
    box.focus();
  }

  function update(latest) {
    session = latest;
    const status = format.status(session);
    show(title, [status, session.title], () => [
      h("h1.clip", {}, session.name),
      h(`span.pill.tone-${status.tone}`, {}, icon(status.icon), status.label),
      session.title && h("span.topic.clip", {}, session.title),
    ]);
    show(facts, [session.usage, session.model], () => [
      h("span", {}, session.agent, session.model && ` · ${session.model}`),
      h("span.shrinks", { title: session.cwd }, icon("folder"), h("span.clip", {}, format.folderName(session.origin ?? session.cwd))),
      session.branch && h("span.shrinks", {}, icon("branch"), h("span.clip", {}, session.branch)),
      session.usage.cost !== null && h("span", {}, format.cost(session.usage)),
    ]);
    show(banner, [session.state, session.last_agent_error, daemon.canRunAgents], () => brokenOff(session, resume));
    details.disabled = !daemon.online;
    requests.update(session);
    box.update(session);
    foot.update(session, feed.timeline);
    drawPlan();
    scroller.refresh();
  }

  return { element, update };
}

/** A stop is nobody's fault, and is told calmly. Only a failure is red. */
function brokenOff({ state, last_agent_error: error, last_turn: turn }, resume) {
  const action = (label, fresh) => button(".primary", label, () => resume(fresh), { disabled: !daemon.canRunAgents });
  if (state === "stopped") {
    const why = turn.outcome === "stopped" ? format.reason(turn.reason) : "";
    return h("div.banner.stopped", {}, icon("pause"),
      h("div.banner-text", {}, h("strong", {}, "Stopped. "), `${why} Nothing is lost.`),
      action("Resume", false));
  }
  if (state !== "failed") return null;
  return h("div.banner.failed", {}, icon("error"),
    h("div.banner-text", {},
      h("p.banner-cause", {}, h("strong", {}, "The turn failed. "), error?.message.split("\n")[0]),
      h("p", {}, withCode(error?.hint ?? ""))),
    NEED_A_FRESH_START.includes(error?.code) ? action("Resume in a new conversation", true) : action("Resume", false));
}
