// All that a worktree session has changed, file by file, and the way to merge it.

import { problemLine } from "./advice.js";
import { daemon } from "./daemon.js";
import { dialog } from "./dialog.js";
import { diffView, plusMinus } from "./diff.js";
import { button, fill, h, icon } from "./dom.js";
import { count, visible } from "./format.js";
import { guarded } from "./guard.js";
import { field } from "./options.js";
import { patchRows } from "./patch.js";

const ROWS_UNFOLDED = 600;
const ROWS_AT_ONCE = 2000;

export function openChanges(session, parent, pageSignal) {
  const { open, signal } = dialog(".changes", `Changes in ${session.name}`, parent, pageSignal);
  const ask = (action, payload) => daemon.ask(action, { session_id: session.id, ...payload });
  const problem = problemLine(signal);
  const body = h("div.dialog-body", { tabindex: 0 }, h("p.hint", {}, "Loading…"));
  const end = h("div.dialog-end");
  const outcome = h("p.merged", { "aria-live": "polite" });
  const offer = button(".primary", "Merge…", confirm, { disabled: true });
  const squash = h("input", { type: "checkbox" });
  const message = h("input", { id: "merge-message", placeholder: "Optional", autocomplete: "off" });
  let shown = null;

  /** Return whether it differs from what was shown. */
  async function load() {
    const diff = await ask("session.diff");
    const signature = JSON.stringify(diff);
    if (signature === shown) return false;
    shown = signature;
    offer.disabled = false;
    fill(body, warningView(diff.warning), filesView(diff));
    return true;
  }

  function rest() {
    fill(end, offer, outcome);
    offer.focus();
  }

  function confirm() {
    fill(outcome);
    const back = button("", "Not now", rest);
    fill(end,
      h("div.merging", {},
        h("p", {}, "This commits what is uncommitted, and merges it all into the branch that is checked out in ", h("code", {}, visible(session.origin)), "."),
        field("Commit message", message),
        h("label.check", {}, squash, "Squash into one commit")),
      back,
      guarded(".primary", "Merge", () => merge().catch(problem.tell)));
    back.focus();
  }

  async function merge() {
    problem.clear();
    if (await load()) throw new Error("Nothing was merged, because the changes are different by now. Look again.");
    const { into, commit, warning } = await ask("session.merge", { squash: squash.checked, message: message.value.trim().toWellFormed() || undefined });
    rest();
    const branch = h("code", {}, visible(into));
    fill(outcome, commit ? ["Merged into ", branch, " as ", h("code", {}, commit.slice(0, 7)), "."] : [branch, " has all of it already."],
      warning && " Newer work on its machine may be missing.");
    await load();
  }

  open(body, problem.element, fill(end, offer, outcome));
  load().catch((error) => {
    fill(body);
    problem.tell(error);
  });
}

const warningView = (warning) => warning && h("p.request-cut", {}, `Warning: ${visible(warning)}`);

function filesView({ patch, files, truncated }) {
  if (!files.length) return h("p.hint", {}, "Nothing has changed since the worktree’s base.");
  const rowsByPath = patchRows(patch);
  const total = (name) => files.reduce((sum, file) => sum + file[name], 0);
  let room = ROWS_UNFOLDED;
  return [
    h("p", {}, `${count(files.length, "file")} changed `, plusMinus(total("added"), total("removed"))),
    truncated && h("p.request-cut", {}, "Some files are too large to show. A merge takes them too."),
    files.map((file) => {
      const rows = rowsByPath.get(file.path);
      const unfolded = rows?.length <= room;
      if (unfolded) room -= rows.length;
      return fileView(file, rows, unfolded);
    }),
  ];
}

/** A file's rows are drawn only once it is unfolded, and a long one in parts. */
function fileView({ path, status, added, removed }, rows, unfolded) {
  const body = h("div.tool-body");
  const summary = h("summary", {},
    h("span.subject", {}, visible(path).replaceAll("\n", "\\u{a}")),
    h("span.tool-result", {}, `${status} `, added !== null && plusMinus(added, removed)),
    icon("chevron"));

  function draw(from) {
    if (!rows?.length) return fill(body, h("p.cut", {}, rows ? "An empty file." : "This file cannot be shown here."));
    const to = from + ROWS_AT_ONCE;
    const part = diffView(rows.slice(from, to));
    body.querySelector(".more")?.remove();
    body.append(part);
    if (to < rows.length) body.append(button(".more", `Show more of ${count(rows.length - to, "further line")}`, () => draw(to)));
    if (from) part.focus({ preventScroll: true });
  }

  return h("details.tool", { open: unfolded, ontoggle: () => body.firstChild || draw(0) }, summary, body);
}
