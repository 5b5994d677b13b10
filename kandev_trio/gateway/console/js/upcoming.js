// The foot of the transcript: what the agent is doing, and the prompts that wait their turn.

import { daemon } from "./daemon.js";
import { h, icon, show } from "./dom.js";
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
    const doing = session.state === "running" && daemon.online && activity(session, starting);
    const empty = timeline.lastSeq === 0;
    const hadFocus = element.contains(document.activeElement);

    show(element, [prompts.map(([id, turn]) => [id, turn.prompt.length]), next, doing, empty, daemon.online], () => {
      const bubble = ([id, turn]) => id === next && !session.waiting
        ? h("div.prompt", {}, promptBubble(turn))
        : h("div.prompt.queued", {}, promptBubble(turn, "Queued",
          guarded(".text", "Withdraw", () => act("turn.withdraw", { turn_id: id }), { disabled: !daemon.online })));
      return [
        empty && h("p.blank", {}, `Nothing here yet. Your first prompt starts ${session.agent}.`),
        prompts.filter(([id]) => id === next).map(bubble),
        doing && h("p.activity", {}, icon(doing.icon), doing.text),
        prompts.filter(([id]) => id !== next).map(bubble),
      ];
    });
    if (hadFocus && !element.contains(document.activeElement)) onFocusLost();
  }

  return { element, update };
}

function activity(session, starting) {
  if (session.pending_permissions.length) return null;
  if (session.waiting) return { icon: "clock", text: "Waiting for another session’s turn to end…" };
  if (session.stalled) return { icon: "clock", text: "The agent has gone quiet…" };
  return { icon: "spinner", text: starting ? `Starting ${session.agent}…` : "Working…" };
}
