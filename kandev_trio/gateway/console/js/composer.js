// The prompt box. What is typed is kept until the daemon has stored it.

import { daemon } from "./daemon.js";
import { button, h } from "./dom.js";

/** Keeps a box's text through navigation and reloads of this tab. */
export function draft(box, owner) {
  const key = (name) => `kandev-trio.draft.${name}`;
  const save = (name) => {
    try {
      sessionStorage.setItem(key(name), box.value);
    } catch {
      sessionStorage.removeItem(key(name)); // Over the quota. The box itself still has the text.
    }
  };
  box.value = sessionStorage.getItem(key(owner)) ?? "";
  box.addEventListener("input", () => save(owner));
  return {
    copyTo: save,
    clear() {
      box.value = "";
      sessionStorage.removeItem(key(owner));
    },
  };
}

export function sendsOnEnter(box, form) {
  box.addEventListener("keydown", (event) => {
    // A phone's keyboard has no Shift+Enter, so there Enter is a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

export function composer(sessionId, act, onSent) {
  let sending = false;
  const box = h("textarea", { rows: 1, "aria-label": "Prompt" });
  const kept = draft(box, sessionId);
  const send = h("button.primary", {}, "Send");
  const cancel = button("", "Cancel", () => act("session.cancel"), { title: "Cancel the running turn and those queued" });
  const element = h("form.composer", { onsubmit: submit }, box, h("div.composer-actions", {}, cancel, send));
  sendsOnEnter(box, element);

  async function submit(event) {
    event.preventDefault();
    if (sending || send.disabled || !box.value.trim()) return;
    sending = box.readOnly = true;
    if (await act("session.prompt", { prompt: box.value.toWellFormed() })) {
      kept.clear();
      onSent();
    }
    sending = box.readOnly = false;
  }

  function update(session) {
    const running = session.state === "running";
    send.disabled = !daemon.canRunAgents;
    cancel.disabled = !daemon.online;
    if (!running && document.activeElement === cancel) box.focus();
    cancel.hidden = !running;
    box.placeholder = running ? "Queue a prompt…" : "Write a prompt…";
  }

  return { element, update, focus: () => matchMedia("(pointer: coarse)").matches || box.focus() };
}
