// The notice of a host that the sandbox has refused, from which it can be allowed.

import { explain } from "./advice.js";
import { daemon } from "./daemon.js";
import { fill, h, icon } from "./dom.js";
import { visible } from "./format.js";
import { guarded } from "./guard.js";

export function blockedHost({ session_id: id, host, rule, message }) {
  if (!rule) return [icon("shield"), h("span", {}, visible(message))];
  const [offer, spelled] = [h("span", { tabindex: -1 }), h("code", {}, visible(rule))];
  const allowed = () => fill(offer, "Now allowed by ", spelled);

  async function allow() {
    await daemon.ask("session.update", { session_id: id, allow: [rule], edited_from: { allow: [] } });
    allowed().focus();
    fill(problem);
  }

  const problem = h("span.problem", { "aria-live": "assertive" });
  const session = daemon.find(id);
  if (session?.allow.includes(rule)) allowed();
  else if (!session?.archived) fill(offer, guarded("", ["Allow ", spelled], () => allow().catch((error) => fill(problem, explain(error)))));
  return [icon("shield"), h("span.blocked", {}, h("span", {}, `The sandbox has blocked ${visible(host)}.`), offer, problem)];
}
