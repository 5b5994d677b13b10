// Start a session. In an empty console, this page also says how to begin.

import { sendsOnEnter, draft } from "./composer.js";
import { daemon } from "./daemon.js";
import { fill, h, icon, show, withCode } from "./dom.js";
import { POLICIES } from "./format.js";
import { sessionHref } from "./sidebar.js";

const WELCOME = "No sessions yet. A session is one conversation with one agent in one folder. " +
  "Start one here, or run `kandev-trio run \"your prompt\"` in a terminal.";

const field = (label, control, hint) => h("div.field", {}, h("label", { for: control.id }, label), control, hint);

export function startPage(signal) {
  const latest = [...daemon.sessions.values()].sort((a, b) => (a.updated_at < b.updated_at ? 1 : -1));
  const folders = [...new Set(latest.map((session) => session.origin ?? session.cwd))];
  let agents = [];
  let busy = false;

  const prompt = h("textarea", { id: "first-prompt", rows: 4, placeholder: "What should the agent do?" });
  const kept = draft(prompt, "new");
  const cwd = h("input.mono", {
    id: "cwd", required: true, list: "folders", value: folders[0], placeholder: "/path/to/project", spellcheck: "false",
  });
  const agent = h("select", { id: "agent", "aria-describedby": "agent-hint", onchange: () => update() });
  const agentHint = h("p.hint", { id: "agent-hint" });
  const permissions = policySelect("ask");
  const name = h("input", { id: "name", maxlength: 64, placeholder: "Optional", autocomplete: "off" });
  const worktree = h("input", { type: "checkbox" });
  const problem = h("p.problem", { "aria-live": "assertive" });
  const submit = h("button.primary", {}, "Start session");
  const intro = h("p.intro");
  const form = h("form.card", { onsubmit: start },
    field("Prompt", prompt),
    field("Folder", cwd, h("datalist", { id: "folders" }, folders.slice(0, 20).map((value) => h("option", { value })))),
    h("div.fields", {}, field("Agent", agent), field("Permissions", permissions), field("Name", name)),
    agentHint,
    problem,
    h("div.form-end", {}, h("label.check", {}, worktree, "Work in a new git worktree"), submit));
  sendsOnEnter(prompt, form);

  async function loadAgents() {
    ({ agents } = await daemon.ask("agent.list").catch(() => ({ agents })));
    const installed = agents.filter((each) => each.path);
    const usual = installed.find((each) => each.name === latest[0]?.agent) ?? installed.find((each) => each.default);
    const chosen = agent.value || (usual ?? installed[0])?.name;
    fill(agent, agents.map((each) =>
      h("option", { value: each.name, selected: each.name === chosen }, each.name, !each.path && " (not installed)")));
    update();
  }

  async function start(event) {
    event.preventDefault();
    if (submit.disabled) return;
    busy = true;
    fill(problem);
    update();
    try {
      const session = await daemon.ask("session.create", {
        agent: agent.value,
        cwd: cwd.value.trim(),
        name: name.value.trim() || null,
        permissions: permissions.value,
        worktree: worktree.checked,
      });
      daemon.remember(session);
      if (prompt.value.trim()) {
        // If it is refused, it waits in the session's own box, where sending it says why.
        await daemon.ask("session.prompt", { session_id: session.id, prompt: prompt.value.toWellFormed() })
          .catch(() => kept.copyTo(session.id));
      }
      kept.clear();
      location.hash = sessionHref(session);
    } catch (error) {
      fill(problem, withCode(error.message));
    }
    busy = false;
    update();
  }

  function update() {
    submit.disabled = busy || !daemon.canRunAgents || !agents.length;
    show(intro, daemon.sessions.size > 0, () => !daemon.sessions.size && withCode(WELCOME));
    const chosen = agents.find((each) => each.name === agent.value);
    show(agentHint, chosen, () => chosen && withCode(advice(chosen)));
  }

  daemon.on("open", loadAgents, signal);
  if (daemon.online) loadAgents();
  const back = h("a.back", { href: "#/" }, icon("back"), "Sessions");
  const element = h("div.start", {}, h("div.column", {}, latest.length > 0 && back, h("h1", {}, "Start a session"), intro, form));
  return { element, update };
}

function advice({ name, path, install, command }) {
  if (!path) return `The daemon cannot find \`${command[0]}\`.${install ? ` Install it with \`${install}\`.` : ""}`;
  return name === "demo" ? "The demo agent needs no account. Try the prompt `/count 20` or `/ask make test`." : "";
}

export function policySelect(chosen) {
  return h("select", { id: "permissions" },
    Object.entries(POLICIES).map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
}
