// The foot of the transcript: what the agent is doing, and the prompts that wait their turn.

import { daemon } from "./daemon.js";
import { h, icon, show } from "./dom.js";
import { clock, onMachine, visible } from "./format.js";
import { guarded } from "./guard.js";
import { promptBubble } from "./items.js";

export function upcoming(act, onFocusLost) {
  const element = h("div.upcoming");

  function update(session, timeline) {
    if (!timeline) {
      const text = daemon.online ? "Loading…" : "This transcript will load when the connection is back.";
      return show(element, text, () => h("p.blank", {}, text));
    }
    const prompts = [...timeline.queued];
    const next = session.open_turns[0];
    const starting = prompts.some(([id]) => id === next);
    const doing = session.state === "running" && daemon.online && activity(session, timeline, starting);
    const empty = timeline.lastSeq === 0 && !session.archived;
    const hadFocus = element.contains(document.activeElement);

    show(element, [prompts.map(([id, turn]) => [id, turn.prompt.length]), next, doing, empty, daemon.online, daemon.canRunAgents], () => {
      const withdraw = (selector, id) => guarded(selector, "Withdraw", () => act("turn.withdraw", { turn_id: id }), { disabled: !daemon.online });
      const bubble = ([id, turn]) => id === next && (session.retry_at || !session.waiting)
        ? h("div.prompt", {}, promptBubble(turn))
        : h("div.prompt.queued", {}, promptBubble(turn, "Queued", withdraw(".text", id)));
      return [
        empty && h("p.blank", {}, `Nothing here yet. Your first prompt starts ${session.agent}.`),
        prompts.filter(([id]) => id === next).map(bubble),
        doing && h("p.activity", {}, icon(doing.icon), doing.text, session.retry_at && h("span.request-actions", {},
          guarded("", "Retry now", () => act("session.resume"), { disabled: !daemon.canRunAgents }), withdraw("", next))),
        prompts.filter(([id]) => id !== next).map(bubble),
      ];
    });
    if (hadFocus && !element.contains(document.activeElement)) onFocusLost();
  }

  return { element, update };
}

function activity(session, { check, lastEvent }, starting) {
  if (session.pending_permissions.length) return null;
  if (session.retry_at) return { icon: "clock", text: `The retry starts at ${clock(session.retry_at)}.` };
  if (session.waiting_reason) return { icon: "clock", text: `Waiting for its job on ${session.machine} to start (${visible(session.waiting_reason)})…` };
  if (session.waiting) return { icon: "clock", text: "Waiting for another session’s turn to end…" };
  if (session.link_down) {
    return { icon: "clock", text: `The link to ${session.machine} is down. The agent may still work…` };
  }
  if (session.stalled) return { icon: "clock", text: "The agent has gone quiet…" };
  if (check) return { icon: "spinner", text: "Checking the work…" };
  if (lastEvent?.code === "setup") return { icon: "spinner", text: "Setting up the worktree…" };
  return { icon: "spinner", text: starting ? `Starting ${session.agent}${onMachine(session)}…` : "Working…" };
}
