// What a session that has reached a cap says, and the way to raise it.

import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";
import { Options } from "./options.js";
import { tabStore } from "./storage.js";

function reachedCaps({ usage, caps_reached: reached }) {
  const words = {
    max_cost: (amount) => format.cost({ ...usage, cost: amount }),
    max_tokens: (number) => format.count(number, "token"),
    max_plan: (percent) => `${percent}% of the week`,
  };
  return reached.map((cap) => ({ ...cap, words: words[cap.name] }));
}

export function capBanner(session, waiting, giveUp, { attempt, resume }) {
  const caps = reachedCaps(session);
  const names = caps.map(({ name }) => name);
  // The banner is drawn anew whenever the session or the connection changes.
  const typedKey = `caps.${session.id}`;
  const options = new Options(names, JSON.parse(tabStore.get(typedKey)) ?? {});
  const isStopped = session.state !== "idle" || session.attention === "budget" || session.unfinished.length > 0;
  const spent = caps.map(({ limit, used, words }) => `${used === null ? "an unreported part" : words(used)} of ${words(limit)}`).join(" and ");

  async function raise() {
    const raised = options.read();
    if (options.isEmpty) options.refuse(names[0], "needs a new total, or 0 for no cap.");
    for (const { name, used, words } of caps) {
      if (raised[name] && used === null) options.refuse(name, "can only be 0, since the agent reports nothing to count.");
      if (raised[name] && raised[name] <= used) options.refuse(name, `is a total, so it must be above the ${words(used)} used so far.`);
    }
    const latest = await daemon.ask("session.update", { session_id: session.id, ...raised });
    tabStore.remove(typedKey);
    if (latest.at_cap) throw new Error("That is saved, but another cap has been reached too.");
    if (isStopped) await resume(latest);
  }

  const submit = guarded(".primary", isStopped ? "Raise and resume" : "Raise", () => attempt(raise()), { disabled: !daemon.canRunAgents });
  const oninput = () => tabStore.set(typedKey, JSON.stringify(options.texts));
  const onkeydown = ({ key, repeat }) => key === "Enter" && !repeat && submit.click();

  return h(`div.banner.cap${isStopped ? ".needs" : ""}`, {}, icon("pause"),
    h("div.banner-text", {},
      h("p", {}, h("strong", {}, "Cap reached. "), `It has used ${spent}. No turn starts until you set a higher total.`),
      waiting),
    h("div.raise", {}, h("div", { oninput, onkeydown }, options.row("", names)), submit, giveUp));
}
