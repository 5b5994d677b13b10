// The prompt box. What is typed is kept until the daemon has stored it.

import { daemon } from "./daemon.js";
import { button, compactButton, h, icon, show } from "./dom.js";
import { guarded } from "./guard.js";
import { CHECK, Options } from "./options.js";
import { outboxOf } from "./outbox.js";

const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function sendsOnEnter(box, form) {
  box.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter, so there Enter is a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  });
}

/** `onSubmit` gets the promise of each send. */
export function composer(sessionId, signal, act, onSubmit) {
  const outbox = outboxOf(sessionId);
  const { draft } = outbox;
  const box = h("textarea", { rows: 1, "aria-label": "Prompt", oninput: edited });
  const sendButton = h("button.primary", {}, "Send");
  const cancel = guarded("", "Cancel", () => act("session.cancel", { keep_unfinished: true }), { title: "Cancel the running turn and those queued" });
  const interrupt = guarded(".interrupt", "Interrupt", () => void submit({ interrupt: true }), { title: "End the running turn, and send this now. The queue stays" });
  const check = new Options(CHECK, draft.check);
  const checkFields = h("fieldset.composer-check", { oninput: checkEdited }, check.row(".until", CHECK));
  const until = compactButton(".text", "Until…", "done", toggleCheck, { title: "Prompt again until a command passes" });
  const onsubmit = (event) => {
    event.preventDefault();
    if (!sendButton.disabled && box.value.trim()) submit();
  };
  const form = h("form.composer", { onsubmit, tabindex: -1 }, checkFields, box, h("div.composer-actions", {}, until, interrupt, cancel, sendButton));
  const outgoing = h("div.outgoing", { "aria-live": "polite" });
  sendsOnEnter(box, form);
  outbox.addEventListener("change", draw, { signal });
  draw();

  /** Only a change of the draft's is put into a field, so that the caret stays while the person types on. */
  function draw() {
    const wasInCheck = checkFields.contains(document.activeElement);
    if (box.value !== draft.text) box.value = draft.text;
    const changed = CHECK.filter((name) => check.texts[name] !== (draft.check[name] ?? ""));
    for (const name of changed) check.set(name, draft.check[name] ?? "");
    showCheck(!changed.length && form.isConnected && !checkFields.hidden);
    if (wasInCheck && checkFields.hidden) box.focus();
    drawOutgoing();
  }

  function drawOutgoing() {
    const { prompts, sending } = outbox;
    const inDoubt = !sending && prompts.length > 0;
    const hadFocus = outgoing.contains(document.activeElement);
    show(outgoing, [prompts.map((each) => each.requestId), inDoubt, draft.unanswered], () => [
      prompts.map(({ text }) => h("p.activity", {}, icon(sending ? "spinner" : "warning"), h("span.clip", {}, sending && "Sending: ", text.slice(0, 200)))),
      (inDoubt || draft.unanswered) && h("p.hint", {}, "This prompt may have arrived. Sending it again will not run it twice."),
      inDoubt && h("div.request-actions", {}, button("", "Send it again", () => onSubmit(outbox.sendHeld())), button("", "Edit it", () => outbox.takeBack())),
    ]);
    if (hadFocus && !outgoing.contains(document.activeElement)) focus();
  }

  /** A check that is filled in is never out of sight. */
  function showCheck(wanted) {
    checkFields.hidden = !wanted && check.isEmpty;
    until.ariaExpanded = !checkFields.hidden;
    until.disabled = !check.isEmpty;
  }

  function toggleCheck() {
    showCheck(checkFields.hidden);
    checkFields.querySelector("input").focus();
  }

  function checkEdited() {
    draft.check = check.texts;
    drawOutgoing();
    showCheck(true);
  }

  function edited() {
    draft.text = box.value;
    drawOutgoing();
  }

  function submit(more) {
    onSubmit((async () => outbox.send({ ...check.read(), ...more }))());
    // What is typed next belongs in the box, also after a click.
    if (form.contains(document.activeElement) && !box.value) focus();
  }

  /** Return whether it was added. A prompt that may have arrived must stay as it is, to run once. */
  function add(text) {
    if (draft.unanswered) return false;
    box.value = [box.value, text].filter(Boolean).join("\n\n");
    edited();
    if (document.activeElement === box) focus();
    return true;
  }

  /** Not the box itself where that raises a keyboard, or where a second Enter would send a draft. */
  function focus() {
    (isTouch() || box.value ? form : box).focus();
  }

  function update(session) {
    const running = session.state === "running";
    const focused = document.activeElement;
    form.hidden = Boolean(session.archived);
    const isCancelling = session.cancelling === "user";
    sendButton.disabled = interrupt.disabled = !daemon.canRunAgents;
    cancel.disabled = !daemon.online;
    cancel.hidden = !running;
    interrupt.hidden = !running || isCancelling || Boolean(session.retry_at) || session.waiting;
    show(cancel, isCancelling, () => (isCancelling ? "Cancelling…" : "Cancel"));
    if (form.contains(focused) && (focused.hidden || focused.disabled)) focus();
    box.placeholder = running ? "Queue a prompt…" : "Write a prompt…";
  }

  return { elements: [outgoing, form], update, focus, add };
}
