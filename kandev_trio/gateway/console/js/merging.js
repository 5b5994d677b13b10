// The foot of Changes: asks for a merge, and shows how the session's latest one stands, whoever began it.

import { explain, sentence } from "./advice.js";
import { daemon } from "./daemon.js";
import { button, h, icon, show } from "./dom.js";
import { randomHex } from "./draft.js";
import { visible } from "./format.js";
import { guarded } from "./guard.js";
import { field } from "./options.js";
import { coloured, terminal } from "./terminal.js";

const code = (text) => h("code", {}, visible(text));

/** Its latest turn, if that is a merge or the agent's fix for one. */
const mergeTurn = ({ last_turn: turn, before_merge: before }) => (turn?.merge || before ? turn : null);

/** What a merge that has happened says. It takes a turn's `merge`, or the answer of `session.merge`. */
export function landed({ into, commit, warning }, wasChecked) {
  return [
    commit ? ["Merged into ", code(into), " as ", code(commit.slice(0, 7)), "."] : [code(into), " has all of it already."],
    wasChecked && " The check passed.",
    warning && h("span.tone-asking.own-lines", {}, sentence(visible(warning))),
  ];
}

export function merging(session, problem, signal) {
  const ask = (action, payload) => daemon.ask(action, { session_id: session.id, ...payload });
  const [state, actions] = [h("div.merge-state", { "aria-live": "polite" }), h("div.actions")];
  const [squash, unchecked] = [h("input", { type: "checkbox", checked: session.squash }), h("input", { type: "checkbox", onchange: draw })];
  const message = h("input", { id: "merge-message", placeholder: "Optional", autocomplete: "off" });
  const [summary, skip] = [h("div"), h("label.check", {}, unchecked, "Run no check, and let protected files change")];
  const form = h("div.merging", {}, summary, field("Commit message", message), h("label.check", {}, squash, "Squash into one commit"), skip);
  const element = h("div.dialog-end", { tabindex: -1 }, state, form, actions);
  const subscription = { subscription_id: randomHex(8) };
  /** "confirming", "starting" or null. */
  let step = null;
  let sent = "";
  let [diff, followed, check] = [null, null, null];

  function go(next) {
    step = next;
    draw();
    (next === "confirming" ? actions.firstChild : element).focus();
  }

  async function start(order) {
    problem.clear();
    go("starting");
    try {
      const { turn_id: turnId } = await ask("session.start_merge", {
        into: diff.into, squash: squash.checked, message: message.value.trim().toWellFormed() || undefined, request_id: randomHex(16), ...order,
      });
      sent = message.value;
      go(null);
      const { turn } = await ask("turn.wait", { turn_id: turnId, chain: true, text: false });
      if (turn.merge?.has_landed) message.value = "";
      if (signal.aborted && turn.merge?.refusal) problem.tell({ message: `Nothing was merged: ${turn.merge.message}` });
    } catch (error) {
      if (step === "starting") go(null);
      else if (error.code === "lost") return; // The merge goes on, and the session will say how it ended.
      problem.tell(error);
    }
  }

  /** Only the turn's events say that its check runs, and what that printed. */
  function follow() {
    const turn = mergeTurn(session);
    check = null;
    followed = turn?.id;
    if (turn?.merge) ask("session.subscribe", { ...subscription, after: turn.first_seq }).catch(() => {});
  }

  function onEvents({ subscription_id: id, events }) {
    if (id !== subscription.subscription_id) return;
    for (const event of events.filter((each) => each.turn_id === followed)) {
      if (event.type === "check.started") check = { command: event.command };
      if (event.type === "check.ended") check = { ...check, ended: event };
    }
    draw();
  }

  function stateView(turn) {
    const progress = (...words) => h("p.progress", {}, icon("spinner"), h("span", {}, words));
    if (step === "starting") return progress("Merging…");
    if (!turn) return session.open_turns.length > 0 && h("p.hint", {}, "It can be merged once it has stopped running.");
    if (!turn.outcome && !turn.merge) return progress("The agent is fixing what stopped the merge…");
    if (!turn.outcome) return check && !check.ended ? progress("Checking the merged files: ", code(check.command)) : progress("Merging…");
    if (turn.merge?.has_landed) return h("p.merged", {}, landed(turn.merge, turn.check_passed));
    if (!turn.merge?.refusal) return h("p", {}, `Nothing was merged: the ${turn.merge ? "merge" : "agent’s fix"} ${["cancelled", "stopped"].includes(turn.outcome) ? "was" : "has"} ${turn.outcome}.`);
    const screen = terminal(check?.ended?.exit_status === 0 ? "" : check?.ended?.output ?? "");
    return [
      h("p.problem", {}, explain({ message: `Nothing was merged: ${turn.merge.message}` })),
      screen.text && h("pre", { tabindex: 0 }, h("span", {}, coloured(screen, 0, screen.text.length))),
    ];
  }

  function actionsFor(mode, canMerge, canFix) {
    if (mode === "open") {
      return guarded("", "Cancel the merge", () => ask("session.cancel", { turn_id: followed }).catch(problem.tell));
    }
    if (mode === "confirming") {
      const merge = () => start({ expect: diff.tree, check: unchecked.checked ? false : undefined });
      return [button("", "Not now", () => go(null)), guarded(".primary", "Merge", merge, { disabled: !canMerge })];
    }
    return mode === "rest" && [
      button(canFix ? "" : ".primary", "Merge…", () => go("confirming"), { disabled: !canMerge }),
      canFix && guarded(".primary", "Have the agent fix it, then merge", () => start({ fix: true })),
    ];
  }

  function draw() {
    const turn = mergeTurn(session);
    const mode = turn && !turn.outcome ? "open" : step ?? "rest";
    const isFree = daemon.online && !session.open_turns.length && Boolean(diff);
    const canMerge = isFree && Boolean(diff.tree && diff.into);
    const canFix = isFree && (diff.conflicts.length > 0 || Boolean(turn?.merge?.can_fix));
    const hadFocus = element.contains(document.activeElement);
    show(state, [mode, turn, check, session.open_turns], () => mode !== "confirming" && stateView(turn));
    show(summary, [diff?.into, session.check, unchecked.checked, session.merge_warning], () => diff?.into && [
      h("p", {}, "This commits what is uncommitted, and merges it all into ", code(diff.into),
        session.check && !unchecked.checked ? [" if the result passes ", code(session.check), "."] : ", with no check."),
      session.merge_warning && h("p.tone-asking", {}, `${sentence(session.merge_warning)}.`),
    ]);
    form.hidden = mode !== "confirming";
    skip.hidden = !session.check && !session.protect.length;
    show(actions, [mode, canMerge, canFix], () => actionsFor(mode, canMerge, canFix));
    if (hadFocus && !element.contains(document.activeElement)) element.focus();
  }

  /** `mergeable` is the diff on show, or null if that is not one to be merged. */
  function update(latest, mergeable) {
    [session, diff] = [latest, mergeable];
    if (mergeTurn(session)?.id !== followed) follow();
    draw();
  }

  daemon.on("events", onEvents, signal);
  daemon.on("open", follow, signal);
  signal.addEventListener("abort", () => ask("session.unsubscribe", subscription).catch(() => {}));
  return { element, update, isEdited: () => ![sent, ""].includes(message.value) };
}
