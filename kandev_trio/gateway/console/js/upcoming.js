// The foot of the transcript: what the agent is doing, and the prompts that wait their turn.

import { daemon } from "./daemon.js";
import { h, icon, show } from "./dom.js";
import { clock, onMachine, visible } from "./format.js";
import { guarded } from "./guard.js";
import { promptBubble } from "./items.js";

export function upcoming(act, onFocusLost) {
  // Apart, so that the buttons of the queue stay as they are, and where they are, while the agent works.
  const [now, queue] = [h("div"), h("div.queue")];
  const element = h("div.upcoming", {}, now, queue);
  const withdraw = (selector, id) => guarded(selector, "Withdraw", () => act("turn.withdraw", { turn_id: id }), { disabled: !daemon.online });

  function update(session, timeline) {
    if (!timeline) {
      const text = daemon.online ? "Loading…" : "This transcript will load when the connection is back.";
      return show(now, text, () => h("p.blank", {}, text));
    }
    const prompts = [...timeline.queued];
    const next = session.open_turns[0];
    const starting = prompts.some(([id]) => id === next);
    const doing = session.state === "running" && daemon.online && activity(session, timeline, starting);
    const empty = timeline.lastSeq === 0 && !session.archived;
    const hadFocus = element.contains(document.activeElement);

    const waits = ([id]) => id !== next || (session.waiting && !session.retry_at);
    const [begun, waiting] = [prompts.filter((each) => !waits(each)), prompts.filter(waits)];
    const stateOf = (turns) => turns.map(([id, turn]) => [id, turn.prompt.length]);

    show(now, [stateOf(begun), doing, empty, daemon.online, daemon.canRunAgents], () => [
      empty && h("p.blank", {}, `Nothing here yet. Your first prompt starts ${session.agent}.`),
      begun.map(([, turn]) => h("div.prompt", {}, promptBubble(turn))),
      doing && h("p.activity", {}, icon(doing.icon), h("span", {}, doing.text), session.retry_at && h("span.request-actions", {},
        guarded("", "Retry now", () => act("session.resume"), { disabled: !daemon.canRunAgents }), withdraw("", next))),
    ]);
    show(queue, [stateOf(waiting), daemon.online], () =>
      waiting.map(([id, turn]) => h("div.prompt.queued", {}, promptBubble(turn, "Queued", withdraw(".text", id)))));
    if (hadFocus && !element.contains(document.activeElement)) onFocusLost();
  }

  return { element, update };
}

function activity(session, { check, lastEvent, turn }, starting) {
  if (session.pending_permissions.length) return null;
  if (session.cancelling) return { icon: "spinner", text: session.cancelling === "feedback" ? "Interrupting…" : "Cancelling…" };
  if (session.retry_at) return { icon: "clock", text: `The retry starts at ${clock(session.retry_at)}.` };
  if (session.waiting_reason) return { icon: "clock", text: `Waiting for its job on ${session.machine} to start (${visible(session.waiting_reason)})…` };
  if (session.waiting) return { icon: "clock", text: "Waiting for another session’s turn to end…" };
  if (session.link_down) {
    return { icon: "clock", text: `The link to ${session.machine} is down. The agent may still work…` };
  }
  if (session.stalled) return { icon: "clock", text: "The agent has gone quiet…" };
  if (session.looping) return { icon: "warning", text: `The agent keeps repeating a call that fails: ${visible(session.looping)}` };
  if (check) return { icon: "spinner", text: "Checking the work…" };
  if (lastEvent?.code === "setup") return { icon: "spinner", text: "Setting up the worktree…" };
  if (!starting && turn?.queued?.cause === "merge") return { icon: "spinner", text: "Merging…" };
  return { icon: "spinner", text: starting ? `Starting ${session.agent}${onMachine(session)}…` : "Working…" };
}
