// A session's policy, and the other settings that are folded away in its details.

import { daemon } from "./daemon.js";
import { h, icon } from "./dom.js";
import { guarded } from "./guard.js";
import { cleared, MERGING, Options, SETTINGS, textsOf } from "./options.js";
import { policySelect } from "./start.js";

export function settings(session, problem) {
  const names = [...SETTINGS, ...(session.repository ? MERGING : [])];
  /** Each field's value as the person last saw it. It follows the session until they edit that field. */
  const base = { ...session };
  const options = new Options(names, textsOf(base, names));
  const edited = () => names.filter((name) => options.texts[name] !== textsOf(base, [name])[name]);
  // Arrow keys change a select at each step, and a policy answers what waits. So only a button sets it.
  const policy = policySelect(session.permissions);
  const isNewPolicy = () => policy.value !== base.permissions;
  const isEdited = () => isNewPolicy() || edited().length > 0;
  const apply = guarded("", "Apply", () => store([]).catch(refused));
  const save = guarded("", "Save", () => store(edited()).catch(refused));
  const policyRow = [h("dt", {}, h("label", { for: policy.id }, "Permissions")), h("dd.policy", { onchange: draw }, policy, apply)];
  const summary = h("summary", {}, icon("chevron"), `Instructions, retries, caps and rules${session.repository ? "; merging" : ""}`);
  const element = h("details.options", { oninput: draw }, summary,
    h("div.option-rows", {}, options.settingRows(), session.repository && [options.row("", ["protect"]), options.row(".ticks", ["auto_merge", "squash"])], save));

  /** Only what was edited is sent, so what has been set elsewhere meanwhile stays. */
  async function store(sent) {
    problem.clear();
    const [typed, values] = [options.texts, options.read(sent)];
    const changes = isNewPolicy() ? { permissions: policy.value } : {};
    for (const name of sent) changes[name] = values[name] ?? cleared(name);
    const lists = Object.fromEntries(sent.filter((name) => Array.isArray(changes[name])).map((name) => [name, base[name]]));
    const saved = await daemon.ask("session.update", { session_id: session.id, ...changes, edited_from: lists });
    for (const name of sent) {
      const hasTypedOn = options.texts[name] !== typed[name];
      if (!hasTypedOn) options.set(name, textsOf(saved, [name])[name]);
      // The next Save must not take a line that the person has never seen for one that they deleted.
      base[name] = hasTypedOn && name in lists ? changes[name] : saved[name];
    }
    update(saved);
  }

  function refused(error) {
    problem.tell(error);
    options.point(error.fields?.[0]);
  }

  function draw() {
    if (!isNewPolicy() && document.activeElement === apply) policy.focus();
    if (!isEdited() && document.activeElement === save) summary.focus();
    apply.disabled = !isNewPolicy() || !daemon.online;
    save.disabled = !isEdited() || !daemon.online;
  }

  function update(latest) {
    const [texts, kept] = [textsOf(latest, names), edited()];
    for (const name of names.filter((each) => !kept.includes(each))) {
      if (texts[name] !== options.texts[name]) options.set(name, texts[name]);
      base[name] = latest[name];
    }
    if (!isNewPolicy() && latest.permissions !== base.permissions) policy.value = latest.permissions;
    base.permissions = latest.permissions;
    draw();
  }

  daemon.ask("agent.list").then(({ agents }) => {
    options.offer("fallback", agents.filter((each) => each.path || session.machine).map((each) => each.name));
  }, problem.tell);
  draw();
  return { policyRow, element, update, isEdited };
}
