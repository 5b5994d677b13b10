// A prompt that is being written. It outlives navigation and reloads of this tab.

import { daemon } from "./daemon.js";
import { tabStore } from "./storage.js";

export const randomHex = (bytes) =>
  Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (byte) => byte.toString(16).padStart(2, "0")).join("");

export class Draft {
  #textKey;
  #requestKey;
  #checkKey;

  constructor(owner) {
    this.#textKey = `draft.${owner}`;
    this.#requestKey = `request.${owner}`;
    this.#checkKey = `check.${owner}`;
  }

  get text() {
    return tabStore.get(this.#textKey) ?? "";
  }

  set text(text) {
    tabStore.remove(this.#requestKey);
    if (text) tabStore.set(this.#textKey, text);
    else tabStore.remove(this.#textKey);
  }

  /** What is typed in the fields for its `until` and `max_attempts`. */
  get check() {
    return JSON.parse(tabStore.get(this.#checkKey)) ?? {};
  }

  set check(texts) {
    tabStore.remove(this.#requestKey);
    tabStore.set(this.#checkKey, JSON.stringify(texts));
  }

  /** It has been sent, and no answer has come. */
  get unanswered() {
    return tabStore.get(this.#requestKey) !== null;
  }

  /** Empty it, and return what it held, with the id under which that is sent. */
  take() {
    const taken = { text: this.text, check: this.check, requestId: tabStore.get(this.#requestKey) ?? randomHex(16) };
    [this.text, this.check] = ["", {}];
    return taken;
  }

  putBack({ text, check, requestId }) {
    this.text = [text, this.text].filter(Boolean).join("\n\n");
    if (!this.check.until) this.check = check;
    if (requestId) tabStore.set(this.#requestKey, requestId);
  }

  /** Until it is answered or edited, each send has the same request id, and so makes one turn. */
  async send(sessionId, check) {
    const requestId = tabStore.get(this.#requestKey) ?? randomHex(16);
    const isUnedited = () => tabStore.get(this.#requestKey) === requestId;
    tabStore.set(this.#requestKey, requestId);
    try {
      await daemon.ask("session.prompt", { session_id: sessionId, prompt: this.text.toWellFormed(), request_id: requestId, ...check });
    } catch (error) {
      if (error.code === "invalid_request" && isUnedited()) tabStore.remove(this.#requestKey);
      throw error;
    }
    if (!isUnedited()) return;
    this.text = "";
    tabStore.remove(this.#checkKey);
  }
}
