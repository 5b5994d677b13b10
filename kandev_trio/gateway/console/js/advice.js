// What went wrong and what to do, made from the API's codes. The API's own hints are for a terminal.

import { daemon } from "./daemon.js";
import { fill, h, withCode } from "./dom.js";
import { visible } from "./format.js";
import { withLabels } from "./options.js";

const NO_FOLDER_THERE = "machine.no_folder";
const RESTART_AGENT = "Resume starts the agent again.";
const HINTS = {
  auth_required: "Then resume.",
  rate_limited: "Wait a little, then resume.",
  quota_exceeded: "Add credit, or wait for the quota to reset. Then resume.",
  provider_unavailable: "Check the network and the provider’s status. Then resume.",
  context_overflow: "The conversation is too long for the model.",
  agent_not_found: "Then resume.",
  start_failed: "Fix that cause, then resume.",
  agent_exited: RESTART_AGENT,
  agent_runtime_error: RESTART_AGENT,
  protocol_error: "Check that the agent speaks ACP v1, and update it if it is old.",
  resume_failed: "The agent cannot load this conversation.",
  agentctl_exited: "Your saved data is safe. Resume once agents can run again.",
  machine_unreachable: "Fix that cause, then resume.",
  machine_lost: "Resume when the machine is back.",
  sandbox_unavailable: "Fix that cause, then resume.",
  setup_failed: "Fix the cause and resume, or correct the setup command in Details.",
  output_limit: "Raise `max_turn_bytes` in `config.toml` if this much output is wanted.",
  stalled: RESTART_AGENT,
  looping: "Give it a hint, or resume.",
  internal_error: "This is a bug in kandev-trio, and the daemon’s log has its traceback.",
};

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** A command of ours that is ready to paste, for the home of this daemon. */
export function command(...words) {
  const home = daemon.home ? ["--home", daemon.home] : [];
  return h("code", {}, ["kandev-trio", ...home, ...words].map(quoted).join(" "));
}

/** `open` starts a daemon. That must not take the place of one which a deploy is about to start. */
export function wayToStart() {
  return daemon.isOnDemand ? ["If the daemon has exited, run ", command("open"), "."] : "If no deploy or restart is under way, start the daemon as you did before.";
}

export function afterFailure({ name, next_step: step, last_agent_error: error }) {
  if (step === "change_settings") {
    return ["Resume with a --model, --mode, --agent-option or --mcp-config that the agent takes: ", command("resume", name, "...")];
  }
  if (error.rule === NO_FOLDER_THERE) {
    return ["Start a new session, in a folder on that machine or in a git worktree. Or create the folder there, then resume."];
  }
  if (error.retry_at) return [`The limit resets at ${new Date(error.retry_at).toLocaleString()}. Then resume.`];
  return [error.remedy && h("span.remedy", {}, withCode(error.remedy)), withCode(HINTS[error.code] ?? "")];
}

/** Where an action's error is told. A lost connection is no refusal, and is forgotten once it is back. */
export function problemLine(signal) {
  const element = h("p.problem", { "aria-live": "assertive" });
  const clear = () => fill(element);
  daemon.on("open", () => element.querySelector(".unanswered") && clear(), signal);
  const clearTooLate = () => element.querySelector(".too-late") && clear();
  return { element, clear, clearTooLate, tell: (error) => fill(element, explain(error)) };
}

/** A message of the API's, with a capital first, unless it begins with a session's or a branch's name. */
export function sentence(message) {
  const names = [...daemon.sessions.values(), ...daemon.archived.values()].flatMap(({ name, target }) => [name, target ?? name]);
  return names.some((name) => message.startsWith(`${name} `)) ? message : message.charAt(0).toUpperCase() + message.slice(1);
}

export function explain({ code, reason, message, fields = [] }) {
  if (code === "lost") return h("span.unanswered", {}, "The connection was lost before an answer came.");
  if (reason === "too_late") return h("span.too-late", {}, "That came too late: it no longer waits. The transcript shows what happened.");
  if (reason === "given_back") return h("span.too-late", {}, message);
  if (code === "no_such_session") return "This session has been removed.";
  if (reason === "runtime_unavailable") return "The agent runtime has stopped.";
  // What follows the first line is not our own words: the names of files, or a hook's output.
  const [first, ...rest] = sentence(withLabels(message, fields)).split("\n");
  return [withCode(visible(first)), rest.length > 0 && h("span.quoted.mono", { tabindex: 0 }, visible(rest.join("\n")))];
}
