// What a stopped or failed session says above its prompt box.

import { afterFailure } from "./advice.js";
import { capBanner } from "./caps.js";
import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";

const STILL_FAILING = {
  check_failed: ["The check still fails. ", "Resume runs it again, and prompts the agent only if it fails."],
  invalid_output: ["The output is still invalid. ", "Resume tells the agent what is wrong, and asks for it again."],
};
const RESUMES = { resume: "Resume", resume_fresh: "Resume in a new conversation" };

const action = (selector, label, perform) => guarded(selector, label, perform, { disabled: !daemon.canRunAgents });
const promptList = (turns) => h("ul.unsent", {}, turns.map((turn) => h("li.clip", {}, turn.task ?? format.topic(turn))));

/** The prompts that a resume would take up, besides a turn that has just broken off. */
function unfinishedList({ unfinished, unsent, cancelled }) {
  const neverSent = new Set(unsent.map((turn) => turn.id));
  const unchecked = unfinished.filter((turn) => !neverSent.has(turn.id));
  return [
    unchecked.length > 0 && [h("p", {}, "Not done until the check passes:"), promptList(unchecked)],
    unsent.length > 0 && [h("p", {}, `Resuming sends ${format.count(unsent.length, "prompt")} that the agent never got:`), promptList(unsent)],
    cancelled && unfinished.length > 0 && h("p", {}, "You have given that up, so your next prompt drops it."),
  ];
}

/** The look and the words of a session that is at rest, if it has any. A stop is nobody's fault, and only a failure is red. */
function trouble(session) {
  const { state, attention, last_agent_error: error, last_turn: turn } = session;
  const says = (what, ...more) => h("p", {}, h("strong", {}, what), more);
  if (state === "failed") {
    const cause = h("p.banner-cause", {}, h("strong", {}, "The turn failed. "), error && error.message.split("\n")[0]);
    return [".failed", "error", cause, error && h("p", {}, afterFailure(session))];
  }
  if (attention === "merge_failed") return [".needs", "warning", says("Not merged. ", "Resume tries again, and lets the agent fix what stops it.")];
  if (attention === "check_failed") return [".needs", "warning", says(...STILL_FAILING[session.failed_check])];
  if (state === "stopped") {
    return [".stopped", "pause", says("Stopped. ", turn.outcome === "stopped" && format.reason(turn.reason), !session.unsent.length && " Nothing is lost.")];
  }
  if (attention === "unfinished") return [".needs", "warning", says("Unfinished.")];
  if (attention !== "looping") return null;
  const call = (session.before_merge ?? turn).looping;
  return [".needs", "warning", says("Looping. ", "The agent kept repeating a call that fails", call && [": ", h("code", {}, format.visible(call))], ". Give it a hint.")];
}

export function interruption(session, { attempt, resume, giveUp }) {
  const { state, unfinished, next_step: step } = session;
  if (session.archived) {
    return h("div.banner", {}, icon("archive"), h("p.banner-text", {}, h("strong", {}, "Archived. "), "Its history is kept, and it takes no prompts."));
  }
  if (state === "running") {
    const summary = h("summary", {}, icon("chevron"), `${format.count(unfinished.length, "unfinished prompt")}, to resume or give up afterwards`);
    return unfinished.length > 0 && h("details.options", {}, summary, promptList(unfinished));
  }
  const drop = unfinished.length > 0 && !session.cancelled && guarded("", "Give up", giveUp, { disabled: !daemon.online });
  if (step === "raise_cap" || (session.at_cap && !step)) return capBanner(session, unfinishedList(session), drop, { attempt, resume });
  const [look, symbol, ...words] = trouble(session) ?? [];
  return look && h(`div.banner${look}`, {}, icon(symbol),
    h("div.banner-text", {}, words, unfinishedList(session)),
    h("div.request-actions", {}, step in RESUMES && action(".primary", RESUMES[step], () => resume(session)), drop));
}
