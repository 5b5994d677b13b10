// Start a session. In an empty console, this page also says how to begin.

import { command, problemLine } from "./advice.js";
import { sendsOnEnter } from "./composer.js";
import { daemon } from "./daemon.js";
import { fill, h, icon, show, withCode } from "./dom.js";
import { Draft } from "./draft.js";
import { POLICIES } from "./format.js";
import { launch } from "./launch.js";
import { CHECK, field, MERGING, Options, SETTINGS } from "./options.js";
import { sessionHref } from "./sidebar.js";
import { tabStore } from "./storage.js";

const WELCOME = "No sessions yet. A session is one conversation with one agent in one folder. Start one here, or run ";
const DEMO = "The demo agent needs no account. Try the prompt `/count 20` or `/ask make test`. ";
const WORKTREE = ["into", "base", "setup", ...MERGING];

const draft = new Draft("new");
// A worktree can take minutes, in which the person may leave this page and come back to a new one.
let launching = null;

export function startPage(signal) {
  const latest = [...daemon.sessions.values()].sort((a, b) => (a.updated_at < b.updated_at ? 1 : -1));
  // A worktree is made from a folder here, wherever its agent runs.
  const foldersOn = (place) => [...new Set(latest
    .filter((session) => (session.origin ? "" : session.machine ?? "") === place).map((session) => session.origin ?? session.cwd))];
  let agents = [];
  let busy = false;
  const kept = JSON.parse(tabStore.get("form")) ?? {};

  const prompt = h("textarea", {
    id: "first-prompt", rows: 4, placeholder: "What should the agent do?", oninput: () => (draft.text = prompt.value),
  });
  prompt.value = draft.text;
  const cwd = h("input.mono", {
    id: "cwd", required: true, list: "folders", value: kept.cwd ?? foldersOn("")[0], placeholder: "/path/to/project", spellcheck: "false",
    "aria-describedby": "cwd-hint",
  });
  const [folders, cwdHint] = [h("datalist", { id: "folders" }), h("p.hint", { id: "cwd-hint" })];
  const machine = h("select", { id: "machine", onchange: offerAgents });
  const machineField = h("div", { hidden: true }, field("Machine", machine));
  const agent = h("select", { id: "agent", "aria-describedby": "agent-hint", onchange: () => update() });
  const agentHint = h("p.hint", { id: "agent-hint" });
  const permissions = policySelect(kept.permissions ?? "ask");
  const name = h("input", { id: "name", maxlength: 64, value: kept.name, placeholder: "Optional", autocomplete: "off" });
  const worktree = h("input", { type: "checkbox", checked: kept.worktree, onchange: () => update() });
  const sandbox = h("input", { type: "checkbox", checked: kept.sandbox, onchange: chooseSandbox });
  const sandboxField = h("label.check", {}, sandbox, "Confine it in a sandbox");
  const options = new Options([...SETTINGS, ...WORKTREE], kept.options);
  const check = new Options(CHECK, draft.check);
  const worktreeFields = h("div.option-rows.panel", {},
    options.row("", ["into", "base"]), options.row("", ["setup", "protect"]), options.row(".ticks", ["auto_merge", "squash"]));
  const more = h("details.options", { open: SETTINGS.some((each) => options.texts[each]) || !check.isEmpty },
    h("summary", {}, icon("chevron"), "More options"),
    h("div.option-rows", {},
      h("div", { oninput: () => (draft.check = check.texts) }, check.row(".until", CHECK)),
      options.settingRows()));
  const problem = problemLine(signal);
  const submit = h("button.primary");
  const intro = h("p.intro");
  const fields = h("fieldset.card", {},
    field("Prompt", prompt),
    machineField,
    field("Folder", cwd, folders),
    cwdHint,
    h("div.fields", {}, field("Agent", agent), field("Permissions", permissions), field("Name", name)),
    agentHint,
    h("div.option-row.ticks", {}, h("label.check", {}, worktree, "Work in a new git worktree"), sandboxField),
    worktreeFields,
    more,
    h("div.form-end", {}, problem.element, submit));
  const form = h("form", { onsubmit: start, oninput: keep, onkeydown: nextOnEnter }, fields);
  sendsOnEnter(prompt, form);

  /** With options unfolded, there is more to fill in below, so Enter must not start the session. */
  function nextOnEnter(event) {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("input, select") || !(more.open || worktree.checked)) return;
    event.preventDefault();
    const stops = [...form.querySelectorAll("input, select, textarea, summary, button")].filter((each) => each.checkVisibility());
    if (!event.repeat) stops[stops.indexOf(event.target) + 1].focus();
  }

  /** A sandbox needs a worktree, and has another default policy. The form shows both. */
  function chooseSandbox() {
    const [from, to] = sandbox.checked ? ["ask", "allow"] : ["allow", "ask"];
    if (permissions.value === from) permissions.value = to;
    worktree.checked ||= sandbox.checked;
    keep();
    update();
  }

  function keep() {
    const settings = {
      agent: agent.value, cwd: cwd.value.trim(), name: name.value.trim(), permissions: permissions.value, worktree: worktree.checked,
      machine: machine.value || undefined, sandbox: sandbox.checked,
    };
    tabStore.set("form", JSON.stringify({ ...settings, options: options.texts }));
    return settings;
  }

  async function loadChoices() {
    const [listed, { machines }] = await Promise.all([
      daemon.ask("agent.list").catch(() => ({ agents })), daemon.ask("machine.list").catch(() => ({})),
    ]);
    agents = listed.agents;
    // A machine that was chosen stays chosen even if it is gone, so that nothing starts here in its place.
    const chosen = machine.options.length ? machine.value : kept.machine;
    const names = new Set([...(machines ?? []).map((each) => each.name), chosen].filter(Boolean));
    fill(machine, h("option", { value: "" }, "The daemon’s own"), [...names].map((value) => h("option", { value, selected: value === chosen }, value)));
    machineField.hidden = !names.size;
    offerAgents();
  }

  /** What another machine has installed is known only once it is reached. */
  function offerAgents() {
    const installed = agents.filter((each) => each.path || machine.value).map((each) => each.name);
    const chosen = [agent.value, kept.agent, latest[0]?.agent, agents.find((each) => each.default)?.name]
      .find((each) => installed.includes(each));
    fill(agent, installed.map((value) => h("option", { value, selected: value === chosen }, value)));
    options.offer("fallback", installed);
    update();
  }

  function start(event) {
    event.preventDefault();
    if (submit.disabled) return;
    try {
      const until = check.read();
      if (until.until && !draft.text.trim()) check.refuse("until", "needs a prompt, whose work it checks.");
      const chosen = options.read([...SETTINGS, ...(worktree.checked ? WORKTREE : [])]);
      if (chosen.auto_merge && !until.until) check.refuse("until", "needs a command, since only work that passes is merged automatically.");
      launching = launch({ ...keep(), ...chosen }, draft, until);
    } catch (error) {
      return problem.tell(error);
    }
    launching.then(() => tabStore.remove("form"), () => {});
    follow();
  }

  /** An outcome waits for a page that can show it. Only one that is still open goes to the session. */
  async function follow() {
    const focused = document.activeElement;
    busy = true;
    problem.clear();
    update();
    const { session, error } = await launching.then((session) => ({ session }), (error) => ({ error }));
    if (session || !signal.aborted) launching = null;
    if (signal.aborted) return;
    if (session) return void (location.hash = sessionHref(session));
    busy = false;
    problem.tell(error);
    update();
    if (form.contains(focused)) focused.focus();
    if (error.fields?.includes("cwd")) cwd.focus();
    for (const group of [options, check]) group.point(error.fields?.[0]);
  }

  function update() {
    fields.disabled = busy;
    worktree.disabled = sandbox.checked;
    // One that is ticked stays in sight, and is refused, so that nothing runs unconfined in its place.
    sandboxField.hidden = Boolean(machine.value) && !sandbox.checked;
    worktreeFields.hidden = !worktree.checked;
    submit.disabled = busy || !daemon.canRunAgents || !agent.value;
    show(submit, busy, () => (busy ? [icon("spinner"), worktree.checked ? "Making the worktree…" : "Starting…"] : "Start session"));
    show(intro, [daemon.sessions.size > 0, daemon.home], () =>
      !daemon.sessions.size && [WELCOME, command("run", "your prompt"), " in a terminal."]);
    const missing = agents.filter((each) => !each.path).map((each) => each.name).join(", ");
    const place = worktree.checked ? "" : machine.value;
    show(folders, place, () => foldersOn(place).slice(0, 20).map((value) => h("option", { value })));
    show(cwdHint, [machine.value, place], () => machine.value &&
      (place ? `A folder on ${place}. It may begin with ~.` : `A repository on the daemon’s machine, which is sent to ${machine.value}.`));
    show(agentHint, [agent.value, missing, machine.value], () => [
      agent.value === "demo" && withCode(DEMO),
      machine.value && [command("machines", "--check", machine.value), " says which agents are installed there."],
      !machine.value && missing && [`Not installed: ${missing}. `, command("agents"), " says how to get them."],
    ]);
  }

  if (launching) follow();
  daemon.on("open", loadChoices, signal);
  if (daemon.online) loadChoices();
  const back = h("a.back", { href: "#/" }, icon("back"), "Sessions");
  const element = h("div.start", {}, h("div.column", {}, latest.length > 0 && back, h("h1", {}, "Start a session"), intro, form));
  return { element, update };
}

export function policySelect(chosen) {
  return h("select", { id: "permissions" },
    Object.entries(POLICIES).map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
}
