// What a stopped or failed session says above its prompt box.

import { afterFailure, wayToResume } from "./advice.js";
import { capBanner } from "./caps.js";
import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";

const STILL_FAILING = {
  check_failed: ["The check still fails. ", "Resume runs it again, and prompts the agent only if it fails."],
  invalid_output: ["The output is still invalid. ", "Resume tells the agent what is wrong, and asks for it again."],
};

const action = (selector, label, perform) => guarded(selector, label, perform, { disabled: !daemon.canRunAgents });
const promptList = (turns) => h("ul.unsent", {}, turns.map((turn) => h("li.clip", {}, format.topic(turn))));

/** The first line, less a last sentence that only leads to the lines below it. */
const headline = (message) => message.split("\n")[0].replace(/(?<=\.) [^.]*:$/, "");

function resumeButton({ last_agent_error: error }, resume) {
  const way = wayToResume(error);
  return way && action(".primary", way === "fresh" ? "Resume in a new conversation" : "Resume", resume);
}

/** A stop is nobody's fault, and is told calmly. Only a failure is red. */
export function interruption(session, { attempt, resume }) {
  const { state, last_agent_error: error, last_turn: turn, unsent } = session;
  if (session.archived) {
    return h("div.banner", {}, icon("archive"), h("p.banner-text", {}, h("strong", {}, "Archived. "), "Its history is kept, and it takes no prompts."));
  }
  const waiting = unsent.length > 0 && [
    h("p", {}, `Resuming sends ${format.count(unsent.length, "prompt")} that the agent never got:`),
    promptList(unsent),
  ];
  if (session.attention === "check_failed") {
    const [what, next] = STILL_FAILING[session.failed_check];
    return h("div.banner.needs", {}, icon("warning"),
      h("div.banner-text", {},
        h("p", {}, h("strong", {}, what), next),
        waiting),
      resumeButton(session, resume));
  }
  if (session.at_cap && (state === "stopped" || state === "idle")) return capBanner(session, waiting, { attempt, resume });
  if (state === "stopped") {
    const why = turn.outcome === "stopped" ? format.reason(turn.reason) : "";
    return h("div.banner.stopped", {}, icon("pause"),
      h("div.banner-text", {}, h("p", {}, h("strong", {}, "Stopped. "), why, !waiting && " Nothing is lost."), waiting),
      resumeButton(session, resume));
  }
  if (session.attention === "unfinished") {
    return h("div.banner.needs", {}, icon("warning"),
      h("div.banner-text", {}, h("p", {}, h("strong", {}, "Unfinished. "), "These were never sent, or their check has not passed:"), promptList(session.unfinished)),
      resumeButton(session, resume));
  }
  if (state !== "failed") return null;
  return h("div.banner.failed", {}, icon("error"),
    h("div.banner-text", {},
      h("p.banner-cause", {}, h("strong", {}, "The turn failed. "), error && headline(error.message)),
      error && h("p", {}, afterFailure(session)),
      waiting),
    resumeButton(session, resume));
}
