// The prompt box. What is typed is kept until the daemon has stored it.

import { daemon } from "./daemon.js";
import { compactButton, h } from "./dom.js";
import { Draft } from "./draft.js";
import { guarded } from "./guard.js";
import { CHECK, Options } from "./options.js";

const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function sendsOnEnter(box, form) {
  box.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter, so there Enter is a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
    event.preventDefault();
    if (!event.repeat) form.requestSubmit();
  });
}

/** `onSubmit` is told that the person wants to send. It is up to it to call `send`. */
export function composer(sessionId, act, onSubmit) {
  const draft = new Draft(sessionId);
  const box = h("textarea", { rows: 1, "aria-label": "Prompt", oninput: edited });
  const sendButton = h("button.primary", {}, "Send");
  const cancel = guarded("", "Cancel", () => act("session.cancel", { keep_unfinished: true }), { title: "Cancel the running turn and those queued" });
  const check = new Options(CHECK, draft.check);
  const checkFields = h("fieldset.composer-check", { oninput: checkEdited }, check.row(".until", CHECK));
  const until = compactButton(".text", "Until…", "done", toggleCheck, { title: "Prompt again until a command passes" });
  const form = h("form.composer", { onsubmit: submit, tabindex: -1 }, checkFields, box, h("div.composer-actions", {}, until, cancel, sendButton));
  const mayHaveArrived = h("p.hint", { hidden: !draft.unanswered }, "This prompt may have arrived. Sending it again will not run it twice.");
  box.value = draft.text;
  sendsOnEnter(box, form);
  showCheck(false);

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
    mayHaveArrived.hidden = true;
    showCheck(true);
  }

  function edited() {
    draft.text = box.value;
    mayHaveArrived.hidden = true;
  }

  function submit(event) {
    event.preventDefault();
    if (!box.readOnly && !sendButton.disabled && box.value.trim()) onSubmit();
  }

  async function send() {
    if (box.readOnly || !box.value.trim()) return;
    const values = check.read();
    box.readOnly = true;
    try {
      await draft.send(sessionId, values);
    } finally {
      const wasInCheck = checkFields.contains(document.activeElement);
      for (const name of CHECK) check.set(name, draft.check[name] ?? "");
      showCheck(false);
      if (wasInCheck && checkFields.hidden) box.focus();
      box.value = draft.text;
      box.readOnly = false;
      mayHaveArrived.hidden = !draft.unanswered;
    }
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
    sendButton.disabled = !daemon.canRunAgents;
    cancel.disabled = !daemon.online;
    cancel.hidden = !running;
    if (form.contains(focused) && (focused.hidden || focused.disabled)) focus();
    box.placeholder = running ? "Queue a prompt…" : "Write a prompt…";
  }

  return { elements: [mayHaveArrived, form], update, focus, send, add };
}
