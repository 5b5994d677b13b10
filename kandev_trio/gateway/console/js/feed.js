// Keeps one session's timeline filled: its end first, then what is live, and history on demand.

import { daemon } from "./daemon.js";
import { ApiError, http } from "./http.js";
import { firstOutsideMessage, Timeline } from "./timeline.js";

const SPAN = 1000;
// As many as a browser asks of one server at once.
const SPANS_AT_ONCE = 6;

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
      const earlier = await this.#stretchEndingAt(before);
      if (this.timeline !== timeline) return;
      for (const event of timeline.provisional ?? []) earlier.add(event);
      if (timeline.provisional) this.timeline = earlier;
      else timeline.prepend(earlier);
      await this.#findPrompts();
    } catch (error) {
      unlessBug(error);
    } finally {
      this.#loading = false;
    }
    if (this.timeline.firstSeq < before) this.#onChange();
  }

  /** Runs for each new connection, and goes on from the last event that was seen. */
  async #follow() {
    try {
      const known = this.timeline;
      if (!known || !(await this.#isStored(known.lastEvent))) {
        const { last_seq: last } = await daemon.ask("session.get", { session_id: this.#id });
        const timeline = await this.#stretchEndingAt(last, SPAN * (1 + SPANS_AT_ONCE));
        if (this.timeline === known) [this.timeline, this.#turns] = [timeline, null];
      }
      if (this.#signal.aborted) return;
      this.#onChange();
      await this.#ask("session.subscribe", { after: this.timeline.lastSeq });
      await (this.timeline.provisional ? this.loadEarlier() : this.#findPrompts());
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
    const whole = async (turn) => (turn.prompt_truncated ? this.#eventAt(turn.first_seq) : { ...turn, at: turn.queued_at });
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

  /** It begins between two messages, because half a message is not good Markdown; or else, after `most` events, is provisional. */
  async #stretchEndingAt(last, most = Infinity) {
    let [events, after, start] = [[], last, -1];
    for (let spans = 1; start < 0 && events.length < most && !this.#signal.aborted; spans = SPANS_AT_ONCE) {
      const ends = Array.from({ length: spans }, (_, index) => after - index * SPAN).filter((end) => end > 0).reverse();
      const earlier = (await Promise.all(ends.map((end) => this.#fetch(Math.max(0, end - SPAN), end)))).flat();
      [events, after] = [earlier.concat(events), Math.max(0, after - spans * SPAN)];
      start = after === 0 ? 0 : firstOutsideMessage(events);
    }
    const timeline = new Timeline(after + Math.max(0, start), start < 0);
    for (const event of events.slice(Math.max(0, start))) timeline.add(event);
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
