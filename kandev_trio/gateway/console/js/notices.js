// The two notices that stand above every route. They report different boundaries: the alert is
// about the daemon and its agent runtime, the warning about this browser and the daemon.

import { daemon } from "./daemon.js";
import { button, h, icon, show, withCode } from "./dom.js";

export function notices() {
  const alertSlot = h("div");
  const warning = h("div", { role: "status" });
  const progress = h("div.notice-detail");
  // aria-disabled, because a disabled button would drop the keyboard's focus.
  const restart = button(".primary", "Restart", () => daemon.restart.busy || daemon.requestRestart());

  const alert = () =>
    h("div.notice.outage", { role: "alert" },
      icon("warning"),
      h("div.notice-text", {},
        h("strong", {}, "The agent runtime has stopped. "),
        "Your saved data is safe. Agents cannot run until kandev-trio restarts.",
        daemon.capability.supported ? progress : h("div.notice-detail", {}, guidance())),
      daemon.capability.supported && restart);

  function update() {
    const down = daemon.runtime.status !== "available";
    const { busy, problem } = daemon.restart;
    show(alertSlot, down && daemon.capability, () => down && alert());
    show(progress, daemon.restart, () => problem && [h("strong", {}, "The restart failed. "), withCode(problem)]);
    show(restart, Boolean(busy), () => (busy ? [icon("spinner"), "Restarting…"] : "Restart"));
    restart.setAttribute("aria-disabled", Boolean(busy));
    restart.disabled = !busy && !daemon.online;
    // A restart is expected to drop the connection.
    const link = busy ? "open" : daemon.link;
    show(warning, link, () => WARNINGS[link]?.());
  }

  return { element: h("div.notices", {}, alertSlot, warning), update };
}

function guidance() {
  return ["Restart it manually: ", withCode(daemon.capability.reason), "."];
}

const warn = (symbol, heading, text) =>
  h("div.notice.link", {}, icon(symbol), h("div.notice-text", {}, h("strong", {}, heading), " ", withCode(text)));

const WARNINGS = {
  lost: () => warn("spinner", "Connection lost.", "Reconnecting… If the daemon has exited, run `kandev-trio open`."),
  "signed-out": () =>
    warn("error", "Connection lost.", "This page’s credential is no longer valid. Run `kandev-trio open` to sign in again."),
};
