// What the page knows of the daemon, and the loop that keeps it connected.

import { ApiError, connectionLost, credential, http } from "./http.js";
import { Socket } from "./socket.js";
import { browserStore } from "./storage.js";

const RETRY_MS = [100, 300, 600, 1000, 1000, 2000];
const RESTART_MS = 45_000;
// The port stays open through a restart, so this many failures mean that the daemon has gone.
const ATTEMPTS_BEFORE_RESTART_FAILS = 5;
const KEEPING_TURNS = 1012;
// The port stays open through a reload too, but an attempt may still reach the code that is leaving.
const ATTEMPTS_BEFORE_RELOAD_FAILS = 3;

class Daemon extends EventTarget {
  /** "connecting", "open", "lost" or "signed-out". It stays "open" through a reload. */
  link = "connecting";
  bootId = null;
  runtime = { status: "available" };
  capability = null;
  /** `{busy, problem}` of the restart that this page asked for, in this boot. */
  restart = {};
  sessions = new Map();
  /** Kept apart, because they count for nothing, and have given up their names. */
  archived = new Map();
  #socket = null;
  /** The connection that requests use. Its `successor` resolves to whether a reload brought another. */
  #current = null;
  #wake = () => {};
  #restartTimer = 0;

  get online() {
    return this.link === "open";
  }

  /** Empty for the default home. It is stored, because advice needs it most when the daemon is away. */
  get home() {
    return browserStore.get("home") ?? "";
  }

  /** Whether a command started the daemon, and not its owner's `serve`. Stored like `home`. */
  get isOnDemand() {
    return browserStore.get("on-demand") === "true";
  }

  get canRunAgents() {
    return this.online && this.runtime.status === "available";
  }

  find(idOrName) {
    return this.sessions.get(idOrName) ?? this.archived.get(idOrName) ?? [...this.sessions.values()].find(({ name }) => name === idOrName);
  }

  /** A daemon that reloads answers all that it has done, so the rest is for its successor. */
  async ask(action, payload) {
    if (!this.#current) throw connectionLost();
    const { socket, successor } = this.#current;
    try {
      return await socket.ask(action, payload);
    } catch (error) {
      if (error.code === "lost" && (await successor.promise)) return this.ask(action, payload);
      throw error;
    }
  }

  /** Listen for "change", "open" (each new connection) or "events" (a page of a session's). */
  on(type, listener, signal) {
    this.addEventListener(type, ({ detail }) => listener(detail), { signal });
  }

  retryNow() {
    this.#wake();
  }

  async stayConnected() {
    for (let failures = 0, isReloading = false; ; failures++) {
      const tried = credential();
      try {
        await this.#connect();
        failures = 0;
        isReloading = (await this.#socket.closed) === KEEPING_TURNS;
        if (!isReloading) this.#lose("lost");
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        this.#socket?.close();
        isReloading &&= error.code !== "unauthorized" && failures < ATTEMPTS_BEFORE_RELOAD_FAILS;
        if (!isReloading) this.#lose(error.code === "unauthorized" ? "signed-out" : "lost");
      }
      if (this.link === "signed-out" || failures >= ATTEMPTS_BEFORE_RESTART_FAILS) {
        this.#failRestart("The daemon did not come back. Its log says why.");
      }
      if (credential() !== tried) continue; // A sign-in came during the attempt, and woke nobody.
      await new Promise((resolve) => {
        this.#wake = resolve;
        if (this.link !== "signed-out") setTimeout(resolve, RETRY_MS[failures] ?? RETRY_MS.at(-1));
      });
    }
  }

  async requestRestart() {
    this.#set({ restart: { busy: true } });
    this.#restartTimer = setTimeout(() => this.#failRestart("The daemon did not come back in time."), RESTART_MS);
    try {
      await http("POST", `system/restart?boot_id=${this.bootId}`);
    } catch (error) {
      this.#failRestart(error.message);
    }
  }

  remember(session) {
    if (!this.sessions.has(session.id)) this.sessions.set(session.id, session);
  }

  #lose(link) {
    this.#current?.successor.resolve(false);
    // A daemon that refuses the credential is another, and nothing is known of its runtime.
    this.#set(link === "signed-out" ? { link, runtime: { status: "available" } } : { link });
  }

  #failRestart(problem) {
    clearTimeout(this.#restartTimer);
    if (this.restart.busy) this.#set({ restart: { problem } });
  }

  async #connect() {
    if (!credential()) throw new ApiError({ code: "unauthorized", message: "no credential" });
    // HTTP first: a browser does not say why a WebSocket was refused.
    const { boot_id, initialState } = await http("GET", "app-state");
    this.capability = await http("GET", "system/restart-capability");
    this.#adopt(boot_id, initialState.agentRuntime, initialState.sessions);
    const socket = (this.#socket = new Socket((action, payload) => this.#onNotification(action, payload)));
    await socket.opened;
    // Asked again on the socket, where answers and notifications come in the order they were true.
    await socket.ask("user.subscribe");
    const status = await socket.ask("system.status");
    browserStore.set("home", status.home ?? "");
    browserStore.set("on-demand", String(status.on_demand));
    this.#adopt(status.boot_id, status.runtime, this.sessions.values());
    const { sessions } = await socket.ask("session.list", { all: true });
    this.archived = new Map(sessions.filter((session) => session.archived).map((session) => [session.id, session]));
    this.#adopt(this.bootId, this.runtime, sessions.filter((session) => !session.archived));
    this.#current?.successor.resolve(true);
    this.#current = { socket, successor: Promise.withResolvers() };
    this.#set({ link: "open" });
    this.#emit("open");
  }

  #adopt(bootId, runtime, sessions) {
    if (bootId !== this.bootId) {
      clearTimeout(this.#restartTimer);
      Object.assign(this, { bootId, runtime, restart: {} });
    }
    this.sessions = new Map(Array.from(sessions, (session) => [session.id, session]));
    this.#noteRuntime(runtime);
    this.#emit("change");
  }

  /** Only a new boot ends an outage. */
  #noteRuntime(runtime) {
    if (runtime.status !== "available") this.runtime = runtime;
  }

  #onNotification(action, payload) {
    if (action === "session.events") return this.#emit("events", payload);
    if (action === "session.state_changed") (payload.archived ? this.archived : this.sessions).set(payload.id, payload);
    if (action === "session.removed" || payload.archived) this.sessions.delete(payload.session_id);
    if (action === "session.removed") this.archived.delete(payload.session_id);
    if (action === "system.agent_runtime.status_changed") this.#noteRuntime(payload);
    this.#emit("change");
  }

  #set(fields) {
    Object.assign(this, fields);
    this.#emit("change");
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

export const daemon = new Daemon();
