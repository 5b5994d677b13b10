// Keeps one session's timeline filled: its end first, then what is live, and history on demand.

import { daemon } from "./daemon.js";
import { ApiError, http } from "./http.js";
import { mayBeInMessage, Timeline } from "./timeline.js";

const SPAN = 1000;
const LONGEST_MESSAGE_KEPT_WHOLE = 5000;

export class Feed {
  timeline = null;
  #id;
  #subscription = Math.random().toString(36).slice(2);
  #signal;
  #onChange;
  #loading = false;
  #turns = null;

  constructor(sessionId, signal, onChange) {
    this.#id = sessionId;
    this.#signal = signal;
    this.#onChange = onChange;
    daemon.on("open", () => this.#follow(), signal);
    daemon.on("events", (page) => this.#receive(page), signal);
    signal.addEventListener("abort", () => this.#ask("session.unsubscribe").catch(unlessBug));
    if (daemon.online) this.#follow();
  }

  get hasEarlier() {
    return this.timeline?.firstSeq > 0;
  }

  async loadEarlier() {
    if (this.#loading || !this.hasEarlier || !daemon.online || this.#signal.aborted) return;
    this.#loading = true;
    const { timeline } = this;
    const before = timeline.firstSeq;
    try {
      timeline.prepend(await this.#stretchEndingAt(before));
      await this.#findPrompts();
    } catch (error) {
      unlessBug(error);
    } finally {
      this.#loading = false;
    }
    if (timeline.firstSeq < before) this.#onChange();
  }

  /** Runs for each new connection, and goes on from the last event that was seen. */
  async #follow() {
    try {
      const known = this.timeline;
      if (!known || !(await this.#isStored(known.lastEvent))) {
        const { last_seq: last } = await daemon.ask("session.get", { session_id: this.#id });
        const timeline = await this.#stretchEndingAt(last);
        if (this.timeline === known) [this.timeline, this.#turns] = [timeline, null];
      }
      if (this.#signal.aborted) return;
      this.#onChange();
      await this.#ask("session.subscribe", { after: this.timeline.lastSeq });
      await this.#findPrompts();
      this.#onChange();
    } catch (error) {
      unlessBug(error);
      if (error.code === "lost") setTimeout(() => daemon.online && !this.#signal.aborted && this.#follow(), 1000);
    }
  }

  /**
   * A restored backup lacks the event, or has another under its `seq`. A journal only grows, and
   * events bear their time, so if this one is still there, so are all before it.
   */
  async #isStored(event) {
    if (!event) return true;
    return JSON.stringify(await this.#eventAt(event.seq)) === JSON.stringify(event);
  }

  async #eventAt(seq) {
    return (await this.#fetch(seq - 1, seq))[0];
  }

  /** A prompt may have been queued far back in the history. The report has the start of each, and its place. */
  async #findPrompts() {
    const { timeline } = this;
    if (!this.hasEarlier || !timeline.lacksPrompts(daemon.find(this.#id)?.open_turns.slice(1) ?? [])) return;
    this.#turns ??= (await daemon.ask("session.report", { session_id: this.#id })).turns;
    const wasQueued = (turn) => turn.first_seq <= timeline.firstSeq &&
      (turn.started_at ?? turn.ended_at ?? timeline.firstAt) >= timeline.firstAt;
    const whole = async (turn) => (turn.prompt_truncated ? this.#eventAt(turn.first_seq) : { prompt: turn.prompt, cause: turn.cause, at: turn.queued_at });
    timeline.learnPrompts(await Promise.all(this.#turns.filter(wasQueued).map(async (turn) => [turn.id, await whole(turn)])));
  }

  #ask(action, payload) {
    return daemon.ask(action, { session_id: this.#id, subscription_id: this.#subscription, ...payload });
  }

  #receive({ subscription_id: subscription, events }) {
    if (subscription !== this.#subscription) return;
    for (const event of events) this.timeline.add(event);
    this.#onChange();
  }

  /** It begins between two messages if it can, because half a message is not good Markdown. */
  async #stretchEndingAt(last) {
    let [events, after, start] = [[], last, -1];
    while (start < 0) {
      const until = after;
      after = Math.max(0, until - SPAN);
      events = [...(await this.#fetch(after, until)), ...events];
      start = after === 0 ? 0 : events.findIndex((event) => !mayBeInMessage(event));
      if (start < 0 && events.length >= LONGEST_MESSAGE_KEPT_WHOLE) {
        start = events.slice(0, SPAN).findIndex((event) => event.text?.endsWith("\n")) + 1;
      }
    }
    const timeline = new Timeline(after + start);
    for (const event of events.slice(start)) timeline.add(event);
    return timeline;
  }

  async #fetch(after, until) {
    const events = [];
    while (after + events.length < until) {
      const page = await http("GET", `sessions/${this.#id}/events?after=${after + events.length}`);
      if (!page.events.length) break;
      events.push(...page.events);
    }
    return events.slice(0, until - after);
  }
}

/** The shell already tells of a lost connection or a removed session. */
function unlessBug(error) {
  if (!(error instanceof ApiError)) throw error;
}
