// Draws a bounded window of the timeline, and moves it as the reader scrolls. The reader either
// follows the end, or stays exactly where they are, whatever arrives.

import { arrange, button, h, icon } from "./dom.js";
import { itemView } from "./items.js";

// Weights are roughly characters drawn.
const BATCH = 12_000;
const WINDOW = 72_000;
const NEAR_EDGE_PX = 2000;
const PAGING_KEYS = ["PageUp", "PageDown", "Home", "End", "ArrowUp", "ArrowDown"];
const weight = (item) => 300 + (item.text?.length ?? (item.kind === "tool" ? 600 : 0));

export class Scroller {
  #list = h("div.items");
  #earlier = h("p.earlier", { hidden: true }, "Loading earlier events…");
  #latest = button(".latest", [icon("down"), "Jump to latest"], () => this.followEnd(true), { hidden: true });
  #views = new Map();
  #following = true;
  /** Home was pressed, and the start is not drawn yet. */
  #seekingStart = false;
  #timeline = null;
  #lastTop = 0;
  #lastHeight = 0;
  #scheduled = false;
  #restUntil = 0;
  #feed;
  #context;
  #footer;
  #port;

  constructor(feed, context, footer, signal) {
    this.#feed = feed;
    this.#context = context;
    this.#footer = footer;
    const column = h("div.column", {}, this.#earlier, this.#list, footer);
    this.#port = h("div.transcript", {
      role: "region",
      "aria-label": "Transcript",
      tabindex: 0,
      onscroll: () => this.#onScroll(),
      // Something that the reader unfolds must not slide away from under them.
      onclick: (event) => event.target.closest("summary, .more") && this.#stopFollowing(),
    }, column);
    this.element = h("div.scroller", {}, this.#port, this.#latest);
    const sizes = new ResizeObserver(() => {
      if (this.#following) this.#scrollTo(this.#port.scrollHeight);
      this.refresh();
    });
    for (const element of [this.#port, column]) sizes.observe(element);
    document.addEventListener("keydown", (event) => this.#onKey(event), { signal });
    signal.addEventListener("abort", () => sizes.disconnect());
  }

  followEnd(focus = false) {
    this.#following = true;
    this.#seekingStart = false;
    if (focus) this.#port.focus();
    this.refresh();
  }

  /** The page around the transcript may shrink and grow again in `change`. How that scrolls it is not the reader's doing. */
  holdThrough(change) {
    this.#onScroll();
    change();
    this.#scrollTo(this.#following ? this.#port.scrollHeight : this.#port.scrollTop);
    this.refresh();
  }

  /** Draw soon. In a flood, drawing rests for as long as it works, which leaves time for input. */
  refresh() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    const frame = () => {
      const started = performance.now();
      if (started < this.#restUntil) return requestAnimationFrame(frame);
      this.#scheduled = false;
      if (this.#feed.timeline && this.element.isConnected) this.#draw();
      this.#restUntil = 2 * performance.now() - started;
    };
    requestAnimationFrame(frame);
  }

  /** The keys also page when no control has the focus, as when the session has just been opened. */
  #onKey(event) {
    if (event.key === "Tab") return this.#leaveOutUnseen();
    if (!PAGING_KEYS.includes(event.key) || event.altKey || event.shiftKey) return;
    if (event.target.contains(this.#port)) this.#port.focus({ preventScroll: true });
    else if (!this.element.contains(event.target)) return;
    if (event.key !== "Home" && event.key !== "End") return;
    // The browser would only go to the edge of what is drawn.
    event.preventDefault();
    if (event.key === "End") return this.followEnd();
    this.#seekingStart = true;
    this.#stopFollowing();
  }

  /** Tab stops only at what is in view, so it never scrolls far back, and soon leaves the transcript. */
  #leaveOutUnseen() {
    const view = this.#port.getBoundingClientRect();
    for (const control of this.#port.querySelectorAll("a, button, summary, [tabindex]")) {
      const { top, bottom } = control.getBoundingClientRect();
      control.tabIndex = bottom > view.top && top < view.bottom ? 0 : -1;
    }
  }

  #stopFollowing() {
    this.#following = false;
    this.refresh();
  }

  get #below() {
    return this.#port.scrollHeight - this.#port.scrollTop - this.#port.clientHeight;
  }

  #onScroll() {
    const top = this.#port.scrollTop;
    if (top === this.#lastTop) return;
    if (top > this.#lastTop && this.#lastTop === 0) this.#seekingStart = false;
    // A port that grows pulls the top back by itself.
    if (top < this.#lastTop && this.#below > 2 && this.#port.clientHeight === this.#lastHeight) this.#following = false;
    else if (this.#below < 24 && !this.#footer.hidden) this.#following = true;
    [this.#lastTop, this.#lastHeight] = [top, this.#port.clientHeight];
    this.refresh();
  }

  #scrollTo(top) {
    if (top !== this.#port.scrollTop) this.#port.scrollTop = top; // Setting it would end a smooth scroll.
    [this.#lastTop, this.#lastHeight] = [this.#port.scrollTop, this.#port.clientHeight];
  }

  #draw() {
    this.#onScroll();
    if (this.#timeline !== this.#feed.timeline) this.#following = !this.#seekingStart;
    const { items } = (this.#timeline = this.#feed.timeline);
    const focused = this.element.contains(document.activeElement) && document.activeElement;
    const nearTop = this.#port.scrollTop < NEAR_EDGE_PX;
    const [start, end] = this.#seekingStart ? [0, after(items, 0, BATCH)] : this.#range(items, nearTop);
    const anchors = this.#following ? [] : this.#anchors();
    const old = this.#views;
    this.#views = new Map(items.slice(start, end).map((item) => [item, old.get(item) ?? itemView(item, this.#context)]));
    for (const view of this.#views.values()) view.update();
    arrange(this.#list, Array.from(this.#views.values(), (view) => view.element));
    this.#earlier.hidden = start === 0 && !this.#feed.hasEarlier;
    this.#footer.hidden = end < items.length;

    const anchor = anchors.find(({ element }) => element.isConnected);
    const drift = anchor ? anchor.element.getBoundingClientRect().top - anchor.top : 0;
    if (this.#seekingStart) this.#scrollTo(0);
    else if (this.#following) this.#scrollTo(this.#port.scrollHeight);
    else if (Math.abs(drift) >= 1) this.#scrollTo(this.#port.scrollTop + drift);
    this.#following ||= !this.#seekingStart && this.#below <= 2 && end === items.length;
    this.#seekingStart &&= this.#feed.hasEarlier;
    this.#latest.hidden = this.#following;
    // An item that leaves the window would take the focus with it, and the keys would stop paging.
    if (focused && !focused.checkVisibility()) this.#port.focus({ preventScroll: true });
    if (start === 0 && this.#port.scrollTop < NEAR_EDGE_PX) this.#feed.loadEarlier();
    if ([items[start], items[end - 1]].some((item) => item && !old.has(item))) this.refresh();
  }

  /** The next window, as indexes. It grows by at most a batch at each end in one frame. */
  #range(items, nearTop) {
    const drawn = [...this.#views.keys()];
    let start = drawn.reduce((found, item) => (found < 0 ? items.lastIndexOf(item) : found), -1);
    let end = drawn.reduceRight((found, item) => found || items.lastIndexOf(item) + 1, 0);
    if (start < 0 || (this.#following && after(items, end, BATCH) < items.length)) {
      return [before(items, items.length, BATCH), items.length];
    }
    const hasRoom = before(items, end, WINDOW / 2) < start;
    if (nearTop || hasRoom) start = before(items, start, BATCH);
    if (this.#following || this.#below < NEAR_EDGE_PX) end = after(items, end, BATCH);
    // What is over the budget goes from the side that is farther from the reader.
    if (this.#port.scrollTop > this.#below) return [nearTop ? start : Math.max(start, before(items, end, WINDOW)), end];
    return [start, this.#following || this.#below < NEAR_EDGE_PX ? end : Math.min(end, after(items, start, WINDOW))];
  }

  /** The first few items in view, and where they are. One of them will still be there afterwards. */
  #anchors() {
    const edge = this.#port.getBoundingClientRect().top;
    const anchors = [];
    for (const element of this.#list.children) {
      const { top, bottom } = element.getBoundingClientRect();
      if (bottom > edge && anchors.push({ element, top }) === 3) break;
    }
    return anchors;
  }
}

function before(items, index, budget) {
  while (index > 0 && budget > 0) budget -= weight(items[--index]);
  return index;
}

function after(items, index, budget) {
  while (index < items.length && budget > 0) budget -= weight(items[index++]);
  return index;
}
