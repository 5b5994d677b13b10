// What merging a worktree session would change in its target, file by file, or what its last merge did.

import { daemon } from "./daemon.js";
import { dialog } from "./dialog.js";
import { diffView, plusMinus } from "./diff.js";
import { button, fill, h, icon, show } from "./dom.js";
import { count, visible } from "./format.js";
import { merging } from "./merging.js";
import { patchRows } from "./patch.js";

const ROWS_UNFOLDED = 600;
const ROWS_AT_ONCE = 2000;

/** An archived session has only its last merge to show. */
export const hasChanges = ({ origin, archived, work }) => Boolean(archived ? work?.commit : origin);

export function openChanges(session, parent, pageSignal) {
  const { open, signal, problem } = dialog(".changes", `Changes in ${session.name}`, parent, pageSignal, () => foot.isEdited());
  const ask = (payload) => daemon.ask("session.diff", { session_id: session.id, ...payload });
  const body = h("div.dialog-body", { tabindex: 0 }, h("p.hint", {}, "Loading…"));
  const foot = merging(session, problem, signal);
  let [mergeable, loadedAt, loads] = [null, null, 0];

  async function load(wantsMerged) {
    const number = ++loads;
    try {
      let diff = wantsMerged || session.archived ? null : await ask();
      const hasNews = Boolean(diff?.files.length || diff?.conflicts.length);
      const isMerged = !hasNews && Boolean(session.work?.commit);
      if (isMerged) diff = await ask({ merged: true });
      if (number !== loads) return;
      mergeable = hasNews ? diff : null;
      const other = (hasNews || wantsMerged) && session.work?.commit &&
        button("", isMerged ? "Show what is not merged" : "Show the last merge", () => load(!isMerged).then(() => body.focus()));
      show(body, [diff, Boolean(other)], () => [headView(diff, isMerged, session), other, filesView(diff)]);
    } catch (error) {
      if (number !== loads || signal.aborted) return;
      mergeable = null;
      show(body, null, () => null);
      problem.tell(error);
    }
    foot.update(session, mergeable);
  }

  /** The diff is read again when a turn has ended, and otherwise stays as it is under the reader. */
  function update() {
    session = daemon.find(session.id) ?? session;
    const now = session.open_turns.length ? loadedAt ?? "running" : `${session.last_turn?.id} ${daemon.bootId}`;
    if (now !== loadedAt && daemon.online) {
      [loadedAt, mergeable] = [now, null];
      load();
    }
    foot.update(session, mergeable);
  }

  open(body, problem.element, session.archived ? "" : foot.element);
  daemon.on("change", update, signal);
  update();
}

function headView({ into, commits, conflicts, warning }, isMerged, session) {
  const target = into && h("code", {}, visible(into));
  const lack = session.target ? ["Its target, ", h("code", {}, visible(session.target)), ", no longer exists"] : "It has no target";
  return [
    warning && h("p.request-cut", {}, `Warning: ${visible(warning)}`),
    h("p", {}, target ? [isMerged ? "Merged into " : "To be merged into ", target] : [lack, ", so it cannot be merged here. This is all that differs from its base."]),
    commits.length > 0 && h("ul.commits", { "aria-label": "Commits" }, commits.map((subject) => h("li", {}, visible(subject)))),
    conflicts.length > 0 && h("div.panel.conflicts", {},
      h("p.tone-asking", {}, `${count(conflicts.length, "file")} in conflict with `, h("code", {}, visible(into)), ". Below are the session’s own changes."),
      h("ul.files", {}, conflicts.map((path) => h("li", {}, visible(path))))),
  ];
}

function filesView({ patch, files, truncated }) {
  if (!files.length) return h("p.hint", {}, "Nothing would change.");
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
