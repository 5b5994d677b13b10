// The foot of the transcript: what the agent is doing, and the prompts that wait their turn.

import { daemon } from "./daemon.js";
import { button, h, icon, show } from "./dom.js";
import { promptBubble } from "./items.js";

export function upcoming(act) {
  const element = h("div.upcoming");
  // Turns that were queued before the part of the history that is loaded, from the session's report.
  const reported = new Map();

  async function lookUp(session, ids, redraw) {
    for (const id of ids) reported.set(id, null);
    const { turns } = await daemon.ask("session.report", { session_id: session.id }).catch(() => ({ turns: [] }));
    for (const turn of turns) reported.set(turn.id, turn);
    redraw();
  }

  function update(session, timeline, redraw) {
    if (!timeline) return show(element, "loading", () => h("p.activity", {}, daemon.online ? "Loading…" : "This transcript will load when the connection is back."));
    const unplaced = session.open_turns.filter((id) => !timeline.hasPlaced(id) && !timeline.queued.has(id));
    const unknown = unplaced.filter((id) => !reported.has(id));
    if (timeline.firstSeq > 0 && unknown.length && daemon.online) lookUp(session, unknown, redraw);
    const older = unplaced.map((id) => [id, reported.get(id)]).filter(([, turn]) => turn && !turn.started_at);
    const prompts = [...older, ...timeline.queued];
    const next = session.open_turns[0];
    const starting = prompts.some(([id]) => id === next);
    const doing = session.state === "running" && daemon.online && activity(session, starting);
    const empty = timeline.lastSeq === 0;

    show(element, [prompts.map(([id]) => id), next, doing, empty, daemon.online], () => {
      const bubble = ([id, turn]) => id === next
        ? h("div.prompt", {}, promptBubble(turn))
        : h("div.prompt.queued", {}, promptBubble(turn, "Queued",
          button(".text", "Withdraw", () => act("session.cancel", { turn_id: id }), { disabled: !daemon.online })));
      return [
        empty && h("p.blank", {}, `Nothing here yet. Your first prompt starts ${session.agent}.`),
        prompts.filter(([id]) => id === next).map(bubble),
        doing && h("p.activity", {}, icon(doing.icon), doing.text),
        prompts.filter(([id]) => id !== next).map(bubble),
      ];
    });
  }

  return { element, update };
}

function activity(session, starting) {
  if (session.pending_permissions.length) return null;
  if (session.waiting) return { icon: "clock", text: "Waiting for another session’s turn to end…" };
  if (session.stalled) return { icon: "clock", text: "The agent has gone quiet…" };
  return { icon: "spinner", text: starting ? `Starting ${session.agent}…` : "Working…" };
}
