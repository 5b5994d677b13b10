// The notices that stand above every route. They report different boundaries: the alert is about the
// daemon and its agent runtime, the warning about this browser and the daemon.

import { command, sentence, wayToStart } from "./advice.js";
import { daemon } from "./daemon.js";
import { button, h, icon, show, withCode } from "./dom.js";
import { guarded } from "./guard.js";

const news = h("div", { "aria-live": "polite" });

/** For what has no page or dialog to be told in. It stays until it is dismissed. */
export function announce(heading, ...text) {
  const notice = warn("warning", heading, text);
  notice.append(button("", "Dismiss", () => notice.remove()));
  return news.appendChild(notice);
}

export function notices(focusPage) {
  const alertSlot = h("div");
  const warning = h("div", { role: "status" });
  const progress = h("div.notice-detail");
  const atStake = h("div.notice-detail");
  const restart = guarded(".primary", "Restart", () => daemon.restart.busy || daemon.requestRestart());

  const alert = () =>
    h("div.notice.outage", { role: "alert" },
      icon("warning"),
      h("div.notice-text", {},
        h("strong", {}, "The agent runtime has stopped"),
        ", but your saved data is safe; to run agents again, ",
        daemon.capability.supported
          ? ["restart kandev-trio.", progress]
          : "stop kandev-trio (or the program that embeds it) and start it again.",
        atStake),
      daemon.capability.supported && restart);

  function update() {
    const down = daemon.runtime.status !== "available";
    const { busy, problem } = daemon.restart;
    if (!down && document.activeElement === restart) focusPage();
    show(alertSlot, down && daemon.capability, () => down && alert());
    show(progress, daemon.restart, () => problem && [h("strong", {}, "The restart failed. "), withCode(sentence(problem))]);
    // Agents on a machine, and those that a reload has kept, have another runtime.
    const names = [...daemon.sessions.values()].filter((session) => down && session.state === "running").map((session) => session.name);
    show(atStake, names, () => names.length > 0 && `That stops the turns that still run, in ${names.join(", ")}. They can be resumed.`);
    show(restart, Boolean(busy), () => (busy ? [icon("spinner"), "Restarting…"] : "Restart"));
    restart.disabled = !busy && !daemon.online;
    // A restart is expected to drop the connection.
    const link = busy ? "open" : daemon.link;
    show(warning, link, () => WARNINGS[link]?.());
  }

  return { element: h("div.notices", {}, alertSlot, warning, news), update };
}

const warn = (symbol, heading, ...text) =>
  h("div.notice.link", {}, icon(symbol), h("div.notice-text", {}, h("strong", {}, heading), " ", text));

const WARNINGS = {
  lost: () => warn("spinner", "Connection lost.", "Reconnecting… ", wayToStart()),
  "signed-out": () =>
    warn("error", "Connection lost.", "This page’s credential is no longer valid. Run ", command("open"), " to sign in again."),
};
