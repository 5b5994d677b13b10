// Prompts that have left the prompt box, until the daemon has stored them. The box is free meanwhile.

import { daemon } from "./daemon.js";
import { Draft } from "./draft.js";
import { tabStore } from "./storage.js";

const outboxes = new Map();

/** One for each session, because a prompt may be on its way for longer than its page is open. */
export function outboxOf(sessionId) {
  if (!outboxes.has(sessionId)) outboxes.set(sessionId, new Outbox(sessionId));
  return outboxes.get(sessionId);
}

class Outbox extends EventTarget {
  /** `{text, check, requestId, fields}` of each, oldest first. */
  prompts;
  /** A promise, while they are being sent. */
  sending = null;
  #sessionId;

  constructor(sessionId) {
    super();
    this.#sessionId = sessionId;
    this.draft = new Draft(sessionId);
    this.prompts = JSON.parse(tabStore.get(`outbox.${sessionId}`)) ?? [];
    this.#offerAgain();
  }

  /** Send the draft, behind those that are here already. */
  send(fields) {
    this.prompts.push({ ...this.draft.take(), fields });
    return this.sendHeld();
  }

  sendHeld() {
    this.sending ??= this.#sendAll().finally(() => {
      this.sending = null;
      this.#changed();
    });
    this.#changed();
    return this.sending;
  }

  /** Put them all back in the draft, before what has been typed since. */
  takeBack() {
    for (const prompt of this.prompts.splice(0).reverse()) this.draft.putBack({ ...prompt, requestId: null });
    this.#changed();
  }

  async #sendAll() {
    try {
      while (this.prompts.length) {
        const [{ text, requestId, fields }] = this.prompts;
        await daemon.ask("session.prompt", { session_id: this.#sessionId, prompt: text.toWellFormed(), request_id: requestId, ...fields });
        this.prompts.shift();
        this.#changed();
      }
    } catch (error) {
      if (error.code === "invalid_request") this.takeBack();
      else this.#offerAgain();
      throw error;
    }
  }

  /** One that may have arrived must be sent again as it is, to run once. So it joins no other text. */
  #offerAgain() {
    if (this.prompts.length === 1 && !this.draft.text) this.draft.putBack(this.prompts.pop());
    this.#changed();
  }

  #changed() {
    tabStore.set(`outbox.${this.#sessionId}`, JSON.stringify(this.prompts));
    this.dispatchEvent(new Event("change"));
  }
}
