// Folds a stretch of a session's events into the items of its transcript. No DOM here.
// The stretch may begin anywhere, even inside a turn; `prepend` joins an earlier one to it.

import { allows } from "./answers.js";
import { splitPiece } from "./pieces.js";

const TEXT_KINDS = { "message.chunk": "message", "thought.chunk": "thought" };

// Other turns come and go while an answer streams.
const QUEUE_EVENTS = ["turn.queued", "turn.ended", "retry.scheduled"];
// These do not end an answer either. Those that are shown stand below it while it goes on.
const ASIDES = ["turn.stalled", "agent.notice", "agent.update", "agent.detached", "agent.attached", "usage.updated", "session.updated"];

const QUIET_EVENTS = 500;

const isChunk = (event) => event.type in TEXT_KINDS;
// Nor does a plan, or more output of a call that began before this stretch.
const isAside = (item) => ASIDES.includes(item.event?.type) || item.kind === "plan" || (item.kind === "tool" && !item.payload);

/** The first of these events that is in no message which began before them, or -1. Almost any event may come amid a message. */
export function firstOutsideMessage(events) {
  const first = events.find(isChunk);
  if (!events.slice(0, QUIET_EVENTS).includes(first)) return 0;
  const endsIt = (event) => isChunk(event) && ["type", "turn_id", "message_id"].some((field) => event[field] !== first[field]);
  const lastChunk = events.findLastIndex(isChunk);
  return events.findIndex((event, index) => event.type === "turn.started" || endsIt(event) || index > lastChunk + QUIET_EVENTS);
}

/** For the item of a message or a thought: all the items that it is split into. */
export const piecesOf = new WeakMap();

export class Timeline {
  /** Each has a `kind`, and a `version` that counts its changes. */
  items = [];
  /** Prompts that have not reached the agent yet, by turn id. */
  queued = new Map();
  /** The item with the latest plan. */
  plan = null;
  /** The item of the check that runs. */
  check = null;
  /** The item of the latest turn that has started. */
  turn = null;
  /** The time of the first event. */
  firstAt = null;
  lastEvent = null;
  /** The id of the turn that is under way where this stretch ends. */
  #running = null;
  /** The items of turns that ended unsent behind the running one. They take their place after it. */
  #held = [];
  #tools = new Map();
  #permissions = new Map();
  /** When each turn that has a place started; undefined if it never did, or not in this stretch. */
  #turns = new Map();

  /** Holds the events after `firstSeq`, up to `lastSeq`. One that begins in a message keeps them, to be folded again. */
  constructor(after, beginsInMessage = false) {
    this.provisional = beginsInMessage ? [] : null;
    this.firstSeq = this.lastSeq = after;
  }

  add(event) {
    if (event.seq <= this.lastSeq) return;
    this.lastSeq = event.seq;
    this.lastEvent = event;
    this.provisional?.push(event);
    this.firstAt ??= event.at;
    if (event.turn_id && !QUEUE_EVENTS.includes(event.type)) this.#running = event.turn_id;
    if (isChunk(event)) return this.#addText(event);
    switch (event.type) {
      case "turn.queued":
        return void this.queued.set(event.turn_id, event);
      case "retry.scheduled":
        return void (this.queued.has(event.turn_id) && this.queued.set(event.turn_id, { ...this.queued.get(event.turn_id), retry: event }));
      case "check.started":
        return void (this.check = this.#push({ kind: "check", started: event }));
      case "check.ended":
        change(this.check ?? this.#push({ kind: "check" }), { ended: event });
        return void (this.check = null);
      case "turn.started":
        return void this.items.push(...this.#held.splice(0), (this.turn = this.#takePrompt(event, event.at)));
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
      case "agent.started":
        return void (event.host && this.#push({ kind: "note", event }));
      case "turn.stalled":
      case "agent.notice":
        return void this.#push({ kind: "note", event });
    }
  }

  /** Join the stretch that ends where this one begins, and complete what began in it. */
  prepend(earlier) {
    const joins = [this.#joinTools, this.#joinPermissions, this.#joinCheck, this.#joinPlan, this.#joinTurns];
    const merged = new Set(joins.flatMap((join) => [...join.call(this, earlier)]));
    const later = this.items.filter((item) => !merged.has(item));
    const end = later.findIndex((item) => item.kind === "end" && item.turnId === earlier.#running);
    if (end < 0) this.#held.unshift(...earlier.#held);
    else later.splice(end + 1, 0, ...earlier.#held);
    if (end < 0) this.#running ??= earlier.#running;
    this.items = [...earlier.items, ...later];
    this.#joinRefusals();
    this.firstSeq = earlier.firstSeq;
    this.firstAt = earlier.firstAt;
  }

  /** Whether a prompt is wanted whose `turn.queued` lies before this stretch. */
  lacksPrompts(queuedTurnIds) {
    return queuedTurnIds.some((id) => !this.queued.has(id) && !this.#turns.has(id)) ||
      this.items.some((item) => item.kind === "prompt" && !item.queued && this.#turns.get(item.turnId));
  }

  /** Take `[turn id, {prompt, at}]` of the turns that were still queued where this stretch begins. */
  learnPrompts(prompts) {
    const known = new Map(prompts);
    for (const item of [...this.items, ...this.#held]) {
      if (item.kind === "prompt" && known.has(item.turnId)) change(item, { queued: known.get(item.turnId) });
    }
    const stillQueued = [...known].filter(([id]) => !this.#turns.has(id));
    this.queued = new Map([...stillQueued, ...[...this.queued].filter(([id]) => !known.has(id))]);
  }

  // Each of these five returns the items of ours that an earlier one now stands for.

  *#joinTools(earlier) {
    for (const [id, begun] of earlier.#tools) {
      const rest = this.#tools.has(id) && this.items.find((item) => item.callId === id && item.turnId === begun.turnId);
      if (!this.#tools.has(id) || this.#tools.get(id) === rest) this.#tools.set(id, begun);
      if (!rest) continue;
      change(begun, {
        title: rest.title ?? begun.title,
        status: rest.status ?? begun.status,
        payload: rest.payload ?? begun.payload,
        appended: (rest.payload ? "" : begun.appended) + rest.appended,
      });
      yield rest;
    }
  }

  *#joinPermissions(earlier) {
    for (const [id, asked] of earlier.#permissions) {
      const answered = this.#permissions.get(id);
      this.#permissions.set(id, asked);
      if (!answered) continue;
      change(asked, { answer: answered.answer });
      yield answered;
    }
  }

  *#joinCheck(earlier) {
    const rest = earlier.check && this.items.find((item) => item.kind === "check" && !item.started);
    if (!rest) return;
    change(earlier.check, { ended: rest.ended });
    yield rest;
  }

  *#joinPlan({ plan: begun }) {
    const rest = this.items.find((item) => item.kind === "plan");
    this.plan ??= begun;
    if (!rest || rest.turnId !== begun?.turnId) return;
    change(begun, { entries: rest.entries });
    if (this.plan === rest) this.plan = begun;
    yield rest;
  }

  *#joinTurns(earlier) {
    for (const [id, startedAt] of earlier.#turns) this.#turns.set(id, startedAt);
    for (const id of earlier.#turns.keys()) this.queued.delete(id);
    this.learnPrompts(earlier.queued);
    for (const item of this.items) {
      if (!earlier.#turns.has(item.turnId)) continue;
      if (item.kind === "end") change(item, { startedAt: this.#turns.get(item.turnId) });
      if (item.kind === "prompt") yield item;
    }
  }

  #joinRefusals() {
    const tools = new Map();
    for (const item of this.items) {
      if (item.kind === "tool") tools.set(item.callId, item);
      if (item.kind === "permission") showRefusalOn(tools.get(item.request?.tool_call_id), item);
    }
  }

  #push(item, index = this.items.length) {
    item.version = 0;
    this.items.splice(index, 0, item);
    return item;
  }

  #addText({ type, turn_id: turnId, message_id: messageId, text, content }) {
    const kind = TEXT_KINDS[type];
    if (content) this.#push({ kind: "content", content });
    if (!text) return;
    let item = this.items.findLast((each) => !isAside(each));
    if (item?.kind !== kind || item.turnId !== turnId || item.messageId !== messageId) {
      item = this.#push({ kind, turnId, messageId, text: "", opener: "", depth: 0 });
      piecesOf.set(item, [item]);
    }
    item.text += text;
    item.version++;
    for (let rest; (rest = splitPiece(item)); ) {
      const pieces = piecesOf.get(item);
      item = this.#push({ kind, turnId, messageId, continued: true, ...rest }, this.items.lastIndexOf(item) + 1);
      piecesOf.set(item, pieces);
      pieces.push(item);
    }
  }

  // A prompt takes its place when its turn starts, not in the midst of the answer that it queued behind.
  #takePrompt({ turn_id: turnId }, startedAt) {
    const item = { kind: "prompt", version: 0, turnId, queued: this.queued.get(turnId), sent: Boolean(startedAt) };
    this.queued.delete(turnId);
    this.#turns.set(turnId, startedAt);
    return item;
  }

  #endTurn(event) {
    const turnId = event.turn_id;
    // After a crash, a check may have no end of its own.
    if (this.check?.started.turn_id === turnId) {
      change(this.check, { ended: { exit_status: null } });
      this.check = null;
    }
    const items = this.#turns.has(turnId) ? [] : [this.#takePrompt(event, undefined)];
    items.push({ kind: "end", version: 0, turnId, event, startedAt: this.#turns.get(turnId) });
    if (this.#running && this.#running !== turnId) return void this.#held.push(...items);
    this.items.push(...items, ...this.#held.splice(0));
    this.#running = null;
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
    const permission = this.#permissions.get(id);
    change(permission, { answer });
    showRefusalOn(this.#tools.get(permission.request?.tool_call_id), permission);
  }
}

/** A call that was not allowed is one item, which says so, not a call and an answer. */
function showRefusalOn(tool, permission) {
  const { request, answer } = permission;
  if (!tool || !answer || tool.refusal?.answer === answer || allows(permission)) return;
  change(tool, { refusal: { request, answer } });
  change(permission, { shownOnTool: true });
}

const isFinal = (status) => ["completed", "failed", "cancelled"].includes(status);

function change(item, fields) {
  Object.assign(item, fields, { version: item.version + 1 });
}
