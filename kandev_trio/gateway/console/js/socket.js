// One WebSocket: requests, notifications, and noticing that it has gone quiet.

import { ApiError, connectionLost, credential } from "./http.js";

const BEAT_MS = 5_000;
const MISSED_BEATS = 3;
const FRAME_MIB = 32;

export class Socket {
  #raw = new WebSocket(new URL("ws", location).href.replace("http", "ws"), ["kandev-trio", `bearer.${credential()}`]);
  #pending = new Map();
  #lastId = 0;
  #missedBeats = 0;
  #beats = setInterval(() => this.#beat(), BEAT_MS);
  #opening = Promise.withResolvers();
  #closing = Promise.withResolvers();
  opened = this.#opening.promise;
  /** Resolves to the close code, if the daemon sent one. */
  closed = this.#closing.promise;

  constructor(notify) {
    this.#raw.onopen = this.#opening.resolve;
    this.#raw.onclose = ({ code }) => this.close(code);
    this.#raw.onmessage = ({ data }) => {
      this.#missedBeats = 0;
      const { id, type, action, payload } = JSON.parse(data);
      const waiter = this.#pending.get(id);
      this.#pending.delete(id);
      if (type === "notification") notify(action, payload);
      else if (type === "error") waiter?.reject(new ApiError(payload));
      else waiter?.resolve(payload);
    };
  }

  ask(action, payload = {}) {
    if (this.#raw.readyState !== WebSocket.OPEN) return Promise.reject(connectionLost());
    const frame = JSON.stringify({ id: ++this.#lastId, type: "request", action, payload });
    // The daemon's refusal of such a frame has no id, so nobody would be told.
    if (new Blob([frame]).size > FRAME_MIB * 2 ** 20) {
      return Promise.reject(new ApiError({ code: "invalid_request", message: `that is over ${FRAME_MIB} MiB, which is too much to send.` }));
    }
    const waiter = Promise.withResolvers();
    this.#pending.set(this.#lastId, waiter);
    this.#raw.send(frame);
    return waiter.promise;
  }

  close(code) {
    clearInterval(this.#beats);
    this.#raw.onmessage = this.#raw.onclose = null;
    this.#raw.close();
    for (const waiter of [this.#opening, ...this.#pending.values()]) waiter.reject(connectionLost());
    this.#closing.resolve(code);
  }

  // A dead tunnel closes nothing. Count beats, not seconds, so that a sleep misses only one.
  #beat() {
    if (++this.#missedBeats > MISSED_BEATS) this.close();
    else if (this.#missedBeats > 1) this.ask("system.status").catch(() => {});
  }
}
