// What a session that has reached a cap says, and the way to raise it.

import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";
import { Options } from "./options.js";
import { tabStore } from "./storage.js";

/** The caps to ask about. One that `config.toml` sets has no `size` here, and may be what was reached. */
function reachedCaps({ usage, max_cost: cost, max_tokens: tokens }) {
  const caps = [
    { name: "max_cost", size: cost, used: usage.cost, words: (amount) => format.cost({ ...usage, cost: amount }) },
    { name: "max_tokens", size: tokens, used: usage.input_tokens + usage.output_tokens, words: (number) => format.count(number, "token") },
  ].filter(({ used }) => used);
  const own = caps.filter(({ size, used }) => size && used >= size);
  return own.length ? own : caps.filter(({ size }) => size === null);
}

export function capBanner(session, waiting, { attempt, resume }) {
  const caps = reachedCaps(session);
  const names = caps.map(({ name }) => name);
  // The banner is drawn anew whenever the session or the connection changes.
  const typedKey = `caps.${session.id}`;
  const options = new Options(names, JSON.parse(tabStore.get(typedKey)) ?? {});
  const isStopped = session.attention === "budget";
  const spent = caps.map(({ size, used, words }) => words(used) + (size ? ` of ${words(size)}` : "")).join(" and ");

  async function raise() {
    const raised = options.read();
    if (options.isEmpty) options.refuse(names[0], "needs a new total, or 0 for no cap.");
    for (const { name, used, words } of caps) {
      if (raised[name] && raised[name] <= used) options.refuse(name, `is a total, so it must be above the ${words(used)} used so far.`);
    }
    const { at_cap: isAtCap } = await daemon.ask("session.update", { session_id: session.id, ...raised });
    tabStore.remove(typedKey);
    if (isAtCap) throw new Error("That is saved, but another cap has been reached too.");
  }

  const submit = guarded(".primary", isStopped ? "Raise and resume" : "Raise", async () => (await attempt(raise())) && isStopped && resume(),
    { disabled: !daemon.canRunAgents });
  const oninput = () => tabStore.set(typedKey, JSON.stringify(options.texts));
  const onkeydown = ({ key, repeat }) => key === "Enter" && !repeat && submit.click();

  return h(`div.banner.cap${isStopped ? ".needs" : ""}`, {}, icon("pause"),
    h("div.banner-text", {},
      h("p", {}, h("strong", {}, "Cap reached. "), `It has used ${spent}. No turn starts until you set a higher total.`),
      waiting),
    h("div.raise", {}, h("div", { oninput, onkeydown }, options.row("", names)), submit));
}
