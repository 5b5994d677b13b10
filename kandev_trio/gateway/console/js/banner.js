// What a stopped or failed session says above its prompt box.

import { afterFailure, wayToResume } from "./advice.js";
import { capBanner } from "./caps.js";
import { daemon } from "./daemon.js";
import { button, h, icon } from "./dom.js";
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

function resumeButton({ last_agent_error: error }, resume, suffix = "") {
  const way = wayToResume(error);
  return way && action(".primary", (way === "fresh" ? "Resume in a new conversation" : "Resume") + suffix, resume);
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
  if (state !== "failed") return null;
  return h("div.banner.failed", {}, icon("error"),
    h("div.banner-text", {},
      h("p.banner-cause", {}, h("strong", {}, "The turn failed. "), error && headline(error.message)),
      error && h("p", {}, afterFailure(session)),
      waiting),
    resumeButton(session, resume));
}

/** Asked before a new prompt takes the place of those that were never sent. */
export function dropQuestion(session, { resumeAndSend, dropAndSend, back }) {
  return h("div.banner.question", { role: "group", "aria-label": "Unsent prompts" },
    h("div.banner-text", {},
      h("strong", {}, `Sending now drops ${format.count(session.unsent.length, "prompt")} that the agent never got:`),
      promptList(session.unsent),
      session.at_cap && h("p", {}, "A cap has been reached, so no prompt can run. To lose none, choose Not now and raise it first.")),
    h("div.request-actions", {},
      // At a cap they would stop again at once, and the new prompt would drop them after all.
      !session.at_cap && resumeButton(session, resumeAndSend, ", then send"),
      action(".danger", "Drop and send", dropAndSend),
      button("", "Not now", back)));
}
