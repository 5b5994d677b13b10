// A session's report and settings, and the way to remove it.

import { daemon } from "./daemon.js";
import { button, fill, h, icon, withCode } from "./dom.js";
import * as format from "./format.js";
import { policySelect } from "./start.js";

export async function openDetails(session, parent) {
  const problem = h("p.problem", { "aria-live": "assertive" });
  const report = h("div");
  const footer = h("div.dialog-end");
  let refusal = null;

  async function ask(action, payload) {
    fill(problem);
    try {
      return await daemon.ask(action, { session_id: session.id, ...payload });
    } catch (error) {
      refusal = error.code;
      fill(problem, withCode(error.message));
    }
  }

  const policy = policySelect(session.permissions);
  policy.onchange = async () => {
    if (!(await ask("session.update", { permissions: policy.value }))) policy.value = daemon.find(session.id).permissions;
  };

  const offerRemoval = () => fill(footer, button(".danger", "Remove session…", () => confirm(false)));

  function confirm(force) {
    const keep = button("", "Keep it", () => {
      fill(problem);
      offerRemoval().firstChild.focus();
    });
    const remove = async (event) => {
      if (event.detail > 1) return; // The second half of a double click confirms nothing.
      if (await ask("session.remove", { force })) location.hash = "#/";
      else if (refusal === "invalid_request") confirm(true);
    };
    const warning = force ? "Removing it anyway ends its turns and discards that work." : "Its history is deleted for good.";
    fill(footer, h("span", {}, warning), keep, button(".danger", force ? "Remove anyway" : "Remove", remove));
    keep.focus();
  }

  const facts = {
    Agent: [session.command?.join(" ") ?? session.agent, session.model, session.mode].filter(Boolean).join(" · "),
    Folder: h("code", {}, session.cwd),
    Branch: session.branch && h("code", {}, session.branch),
    Created: format.clock(session.created_at),
    Tokens: format.tokens(session.usage),
    Cost: format.cost(session.usage),
    Id: h("code", {}, session.id),
  };
  const dialog = h("dialog", { "aria-labelledby": "details-title", closedby: "any", onclose: () => dialog.remove() },
    h("div.dialog-top", {},
      h("h2.clip", { id: "details-title" }, session.name),
      button(".text", icon("cross"), () => dialog.close(), { "aria-label": "Close" })),
    h("div.dialog-body", { tabindex: 0 },
      h("dl", {},
        Object.entries(facts).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
        h("dt", {}, h("label", { for: policy.id }, "Permissions")), h("dd", {}, policy)),
      report),
    problem,
    offerRemoval());
  parent.appendChild(dialog).showModal();
  const answer = await ask("session.report");
  if (answer) fill(report, reportView(answer, session.cwd));
}

function reportView({ turns, turn_count: total, files_changed: files }, cwd) {
  return [
    files.length > 0 && [
      h("h3", {}, `${format.count(files.length, "file")} changed`),
      h("ul.files", {}, files.map((path) => h("li", {}, format.relative(path, cwd)))),
    ],
    total > 0 && [
      h("h3", {}, total > turns.length ? `The latest ${turns.length} of ${total} turns` : format.count(total, "turn")),
      h("ul.turns", {}, turns.toReversed().map((turn) => {
        const { label } = turn.outcome ? format.outcome(turn.outcome) : { label: turn.started_at ? "Running" : "Queued" };
        const facts = [label, format.between(turn.started_at, turn.ended_at), format.cost(turn.usage)];
        return h("li", {}, h("span.clip", {}, format.topic(turn)), h(`span${turn.error ? ".tone-failed" : ""}`, {}, facts.filter(Boolean).join(" · ")));
      })),
    ],
  ];
}
