// Buttons that approve, cancel, resume or delete. A click counts only if it can have been aimed at
// that button: it has stood still for a moment, and is not busy with the click before.

import { button } from "./dom.js";

const SETTLE_MS = 500;
const TOLERANCE_PX = 3;
const states = new WeakMap();
let timer = 0;
let frame = 0;

/** Like `button`. If `perform` returns a promise, the button is busy until that settles. */
export function guarded(selector, label, perform, attributes) {
  const state = { place: null, since: Infinity, busy: false };
  // aria-disabled, because a disabled button would drop the keyboard's focus.
  const element = button(`.guarded${selector}`, label, onClick, { "aria-disabled": "true", ...attributes });
  states.set(element, state);

  async function onClick({ detail: clicks }) {
    // A key press, which counts no clicks, goes to the focused button wherever that has moved.
    if (state.busy || clicks > 1 || (clicks === 1 && !observe(element))) return;
    state.busy = true;
    observe(element);
    try {
      await perform();
    } finally {
      state.busy = false;
      observeSoon();
    }
  }

  return element;
}

/** Note where the button is now. Return whether it takes a click. */
function observe(element) {
  const [state, place, now] = [states.get(element), placeOf(element), performance.now()];
  if (!place) state.since = Infinity;
  else if (!state.place || moved(state.place, place)) state.since = now;
  state.place = place;
  const ready = !state.busy && now - state.since >= SETTLE_MS;
  element.ariaDisabled = !ready;
  if (place && !ready) timer ||= setTimeout(observeAll, SETTLE_MS / 10);
  return ready;
}

function placeOf(element) {
  const { x, y, width } = element.getBoundingClientRect();
  if (!width) return null;
  const place = { x, y, scrolled: 0, extent: 0 };
  for (let parent = element.parentElement; parent; parent = parent.parentElement) {
    place.scrolled += parent.scrollTop;
    place.extent += parent.scrollHeight;
  }
  return place;
}

/** Scrolling a page that is otherwise the same is the person's own doing, and surprises nobody. */
function moved(was, is) {
  const differ = (a, b) => Math.abs(a - b) > TOLERANCE_PX;
  const onlyScrolled = was.extent === is.extent && !differ(was.y + was.scrolled, is.y + is.scrolled);
  return differ(was.x, is.x) || (differ(was.y, is.y) && !onlyScrolled);
}

function observeAll() {
  clearTimeout(timer);
  cancelAnimationFrame(frame);
  timer = frame = 0;
  for (const element of document.querySelectorAll(".guarded")) observe(element);
}

function observeSoon() {
  frame ||= requestAnimationFrame(observeAll);
}

new MutationObserver(observeSoon).observe(document.body, {
  subtree: true, childList: true, characterData: true, attributeFilter: ["class", "hidden", "open"],
});
for (const type of ["resize", "scroll", "input"]) addEventListener(type, observeSoon, { capture: true });
