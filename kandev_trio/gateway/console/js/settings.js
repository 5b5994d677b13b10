// A session's instructions, retries, caps and rules, folded away in its details.

import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import { guarded } from "./guard.js";
import { INSTRUCTIONS, LIMITS, LIMITS_HINT, Options, RULES, textsOf } from "./options.js";

const NAMES = [...INSTRUCTIONS, ...LIMITS, ...RULES];

export function settings(session, problem) {
  let stored = textsOf(session, NAMES);
  const options = new Options(NAMES, stored);
  const save = guarded("", "Save", () => store().catch(problem.tell));
  const summary = h("summary", {}, icon("chevron"), "Instructions, retries, caps and rules");
  const element = h("details.options", { oninput: draw }, summary,
    h("div.option-rows", {}, options.row("", INSTRUCTIONS), options.row(".limits", LIMITS), h("p.hint", {}, LIMITS_HINT), options.row("", RULES), save));
  const edited = () => NAMES.filter((name) => options.texts[name] !== stored[name]);

  /** Only what was edited is sent, so what has been set elsewhere meanwhile stays. */
  async function store() {
    problem.clear();
    const [names, typed] = [edited(), options.texts];
    const emptied = Object.fromEntries(names.map((name) => [name, RULES.includes(name) ? [] : ""]));
    const saved = await daemon.ask("session.update", { session_id: session.id, ...emptied, ...options.read(names) });
    stored = typed;
    update(saved);
  }

  function draw() {
    const unchanged = !edited().length;
    if (unchanged && document.activeElement === save) summary.focus();
    save.disabled = unchanged || !daemon.online;
  }

  /** A field follows the session until the person edits it. */
  function update(latest) {
    const [texts, kept] = [textsOf(latest, NAMES), edited()];
    for (const name of NAMES) if (!kept.includes(name) && texts[name] !== stored[name]) options.set(name, texts[name]);
    stored = texts;
    draw();
  }

  draw();
  return { element, update };
}
