// Folds a stretch of a session's events into the items of its transcript. No DOM here.
// The stretch may begin anywhere, even inside a turn; `prepend` joins an earlier one to it.

import { splitPiece } from "./pieces.js";

const TEXT_KINDS = { "message.chunk": "message", "thought.chunk": "thought" };

export const isChunk = (event) => event.type in TEXT_KINDS;

export class Timeline {
  /** Each has a `kind`, and a `version` that counts its changes. */
  items = [];
  /** Prompts that have not reached the agent yet, by turn id. */
  queued = new Map();
  /** The item with the latest plan. */
  plan = null;
  #tools = new Map();
  #permissions = new Map();
  #turns = new Map();

  /** Holds the events after `firstSeq`, up to `lastSeq`. */
  constructor(after) {
    this.firstSeq = this.lastSeq = after;
  }

  add(event) {
    if (event.seq <= this.lastSeq) return;
    this.lastSeq = event.seq;
    if (isChunk(event)) return this.#addText(event);
    switch (event.type) {
      case "turn.queued":
        return void this.queued.set(event.turn_id, event);
      case "turn.started":
        return this.#placePrompt(event, event.at);
      case "turn.ended":
        return this.#endTurn(event);
      case "tool.updated":
      case "tool.output":
        return this.#updateTool(event);
      case "permission.requested":
        return void this.#permissions.set(event.permission_id, this.#push({ kind: "permission", request: event }));
      case "permission.resolved":
        return this.#resolve(event);
      case "plan.updated":
        if (this.plan?.turnId !== event.turn_id) this.plan = this.#push({ kind: "plan", turnId: event.turn_id });
        return change(this.plan, { entries: event.entries });
      case "agent.failed":
        // Inside a turn, the turn's end has the same error.
        return void (event.turn_id || this.#push({ kind: "note", event }));
      case "turn.stalled":
      case "agent.notice":
        return void this.#push({ kind: "note", event });
    }
  }

  /** Join the stretch that ends where this one begins, and complete what began in it. */
  prepend(earlier) {
    const merged = new Set();
    for (const [id, begun] of earlier.#tools) {
      const rest = this.items.find((item) => item.callId === id && item.turnId === begun.turnId);
      if (rest) {
        const output = rest.payload ? {} : { payload: begun.payload, appended: begun.appended + rest.appended };
        change(begun, { ...rest, title: rest.title ?? begun.title, status: rest.status ?? begun.status, ...output });
        merged.add(rest);
      }
      if (!this.#tools.has(id) || this.#tools.get(id) === rest) this.#tools.set(id, begun);
    }
    for (const [id, asked] of earlier.#permissions) {
      const answered = this.#permissions.get(id);
      if (answered) change(asked, { answer: answered.answer });
      merged.add(answered);
      this.#permissions.set(id, asked);
    }
    for (const [id, { startedAt }] of earlier.#turns) change(this.#turn(id), { startedAt: this.#turn(id).startedAt ?? startedAt });
    for (const item of this.items) {
      const queued = item.kind === "prompt" && earlier.queued.get(item.turnId);
      if (queued) change(item, { queued });
      if (item.kind === "end") change(item, { startedAt: this.#turn(item.event.turn_id).startedAt });
    }
    const stillQueued = [...earlier.queued].filter(([id]) => !this.#turns.has(id));
    this.queued = new Map([...stillQueued, ...this.queued]);
    this.plan ??= earlier.plan;
    this.items = [...earlier.items, ...this.items.filter((item) => !merged.has(item))];
    this.firstSeq = earlier.firstSeq;
  }

  /** Whether the turn has started or ended in this stretch. */
  hasPlaced(turnId) {
    return this.#turns.has(turnId);
  }

  #push(item) {
    item.version = 0;
    this.items.push(item);
    return item;
  }

  #turn(id) {
    if (!this.#turns.has(id)) this.#turns.set(id, {});
    return this.#turns.get(id);
  }

  #addText({ type, turn_id: turnId, text, content }) {
    const kind = TEXT_KINDS[type];
    if (content) this.#push({ kind: "content", content });
    if (!text) return;
    let item = this.items.at(-1);
    if (item?.kind !== kind || item.turnId !== turnId) item = this.#push({ kind, turnId, text: "", opener: "" });
    item.text += text;
    item.version++;
    for (let rest; (rest = splitPiece(item)); ) item = this.#push({ kind, turnId, continued: true, ...rest });
  }

  // A prompt takes its place when its turn starts, not in the midst of the answer that it queued behind.
  #placePrompt({ turn_id: turnId }, startedAt) {
    this.#push({ kind: "prompt", turnId, queued: this.queued.get(turnId) });
    this.queued.delete(turnId);
    this.#turn(turnId).startedAt = startedAt;
  }

  #endTurn(event) {
    if (!this.#turns.has(event.turn_id)) this.#placePrompt(event, undefined);
    this.#push({ kind: "end", event, startedAt: this.#turn(event.turn_id).startedAt });
  }

  #updateTool({ type, tool_call_id: callId, turn_id: turnId, title, status, payload, text }) {
    let tool = this.#tools.get(callId);
    // Agents use an id again, for a new call, once the old one has finished.
    if (!tool || (payload && isFinal(tool.status) && (!isFinal(status) || (turnId && turnId !== tool.turnId)))) {
      this.#tools.set(callId, (tool = this.#push({ kind: "tool", callId, turnId, appended: "" })));
    }
    if (type === "tool.output") change(tool, { appended: tool.appended + text });
    else change(tool, { title, status, ...(payload && { payload, appended: "" }) });
  }

  #resolve(answer) {
    const id = answer.permission_id;
    if (!this.#permissions.has(id)) this.#permissions.set(id, this.#push({ kind: "permission" }));
    change(this.#permissions.get(id), { answer });
  }
}

export const isFinal = (status) => ["completed", "failed", "cancelled"].includes(status);

function change(item, fields) {
  Object.assign(item, fields, { version: item.version + 1 });
}
