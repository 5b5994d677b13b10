// "What happened last night?": what needs the person, what is ready, what was merged, and what it all cost.

import { explain } from "./advice.js";
import { hasChanges, openChanges } from "./changes.js";
import { daemon } from "./daemon.js";
import { arrange, button, compactButton, h, icon, show } from "./dom.js";
import { randomHex } from "./draft.js";
import * as format from "./format.js";
import { guarded } from "./guard.js";
import { landed } from "./merging.js";
import { announce } from "./notices.js";
import { row } from "./sidebar.js";
import { browserStore } from "./storage.js";

const HOURS = { 12: "12 hours", 24: "24 hours", 72: "3 days", 168: "7 days" };
const MOST_ROWS = 200;
// A session is in the first group that takes it. What still waits for the person is listed however old it is.
const GROUPS = [
  { title: "Needs you", takes: (session) => format.needsPerson(session) && !session.ready_to_merge, isTimeless: true },
  { title: "Ready to merge", takes: (session) => session.ready_to_merge, isTimeless: true, hasMergeAll: true },
  { title: "Still running", takes: (session) => session.open_turns.length > 0 },
  { title: "Not merged", takes: (session) => !session.archived && format.work(session) && session.work.status !== "merged", isTimeless: true },
  { title: "Merged", takes: (session) => session.work?.status === "merged" },
  { title: "The rest", takes: () => true },
];

const oldestFirst = (a, b) => (a.created_at < b.created_at ? -1 : 1);

/** The latest "Merge all", which goes on if the person leaves this page: `{entries, stage}`. */
let batch = null;
let redraw = null;

export function reviewPage(signal) {
  let rows = new Map();
  const period = h("select", { "aria-label": "Period", onchange: choosePeriod }, Object.entries(HOURS).map(([value, label]) =>
    h("option", { value, selected: value === (browserStore.get("period") ?? "24") }, `The last ${label}`)));
  const mergeAll = button(".primary", "Merge all…", offerAll);
  const groups = GROUPS.map((group) => {
    const [heading, list] = [h("h2"), h("ul")];
    return { ...group, heading, list, element: h("section", {}, h("header", {}, heading, group.hasMergeAll && mergeAll), list) };
  });
  const [totals, results, actions] = [h("div.intro"), h("ul", { "aria-live": "polite" }), h("div.actions")];
  const panel = h("div.panel", { tabindex: -1 }, results, actions);
  const element = h("div.start.review", {}, h("div.column", {},
    h("a.back", { href: "#/" }, icon("back"), "Sessions"),
    h("div.review-top", {}, h("h1", {}, "Last night"), period),
    totals, panel, groups.map((group) => group.element)));

  function choosePeriod() {
    browserStore.set("period", period.value);
    update();
  }

  function offerAll() {
    const ready = [...daemon.sessions.values()].filter((session) => session.ready_to_merge);
    batch = { stage: "offered", entries: ready.sort(oldestFirst).map((session) => ({ session })) };
    update();
    panel.focus();
  }

  function dismiss() {
    batch = null;
    update();
  }

  const review = (session) => openChanges(daemon.find(session.id) ?? session, element, signal);

  function item(session) {
    const found = row(session, rows.get(session.id), false);
    if (!rows.has(session.id)) found.append(compactButton("", "Changes", "branch", () => review(session)));
    found.lastChild.hidden = !hasChanges(session);
    return found;
  }

  function update() {
    const earliest = Date.now() - period.value * 3_600_000;
    const isActive = (session) => session.open_turns.length > 0 || Date.parse(session.updated_at) >= earliest;
    const all = [...daemon.sessions.values(), ...daemon.archived.values()].sort(oldestFirst);
    const byGroup = Map.groupBy(all, (session) => groups.find((group) => group.takes(session)));
    const drawn = new Map();
    for (const group of groups) {
      const members = (byGroup.get(group) ?? []).filter((session) => group.isTimeless || isActive(session));
      const listed = members.slice(-MOST_ROWS);
      group.element.hidden = !members.length;
      group.heading.textContent = `${group.title} (${listed.length < members.length ? `the latest ${listed.length} of ` : ""}${members.length})`;
      arrange(group.list, listed.map((session) => drawn.set(session.id, item(session)).get(session.id)));
    }
    rows = drawn;
    const lines = totalsOf(all.filter(isActive));
    show(totals, lines, () => lines.map((line) => h("p", {}, line)));
    mergeAll.disabled = !daemon.online || ["running", "stopping"].includes(batch?.stage);
    panel.hidden = !batch;
    if (!batch) return;
    const hadFocus = panel.contains(document.activeElement);
    show(results, batch.entries.map(({ session, turnId, ...rest }) => [session.id, rest]), () => batch.entries.map((entry) => entryView(entry, review)));
    show(actions, [batch.stage, batch.entries.length], () => ({
      offered: [button("", "Not now", dismiss), guarded(".primary", `Merge ${format.count(batch.entries.length, "session")}`, mergeEach)],
      running: [guarded("", "Stop", stop), h("p.hint", {}, "Keep this tab open until all are done.")],
      stopping: h("p.hint", {}, "Stopping…"),
      done: button("", "Dismiss", dismiss),
    })[batch.stage]);
    if (hadFocus && !panel.contains(document.activeElement)) panel.focus();
  }

  redraw = update;
  signal.addEventListener("abort", () => (redraw = null));
  return { element, update };
}

function totalsOf(sessions) {
  if (!sessions.length) return ["No session was active in that time."];
  const cost = format.totalCost(sessions);
  // A plan is the account's, so each agent's latest report stands for all of its sessions.
  const latestLast = sessions.filter((session) => session.plan).sort((a, b) => (a.updated_at < b.updated_at ? -1 : 1));
  const plans = new Map(latestLast.map(({ agent, plan }) => [agent, plan]));
  return [
    `${format.count(sessions.length, "session")} active${cost && `, at a total cost of ${cost}`}.`,
    ...Array.from(plans, ([agent, plan]) => `The plan of ${agent}: ${format.planUse(plan)}`),
  ];
}

/** Changes has the rest of a merge: its check as it runs, the output of a failure, and the offer to fix it. */
function entryView({ session, isBegun, isStopped, result, error }, review) {
  const { name, target, origin, check, merge_warning: warning } = session;
  let words = ["into ", target ? h("code", {}, target) : "the branch that is checked out", ` in ${format.folderName(origin)}`,
    warning && h("span.tone-asking", {}, `, but ${warning}`)];
  if (isBegun) words = ["Merging", check && [", if the result passes ", h("code", {}, format.visible(check))], "…"];
  if (result) words = landed(result);
  if (error) words = h("span.problem", {}, explain(error));
  if (isStopped) words = "Not merged: you stopped it.";
  return h("li", {}, h("span", {}, h("strong", {}, name), " ", words),
    isBegun && !result && !isStopped && compactButton("", "Changes", "branch", () => review(session)));
}

/** As Ctrl-C does to `merge --all`: the open merge is cancelled, and no other begins. */
function stop() {
  batch.stage = "stopping";
  redraw?.();
  const open = batch.entries.find((entry) => entry.turnId && !entry.result && !entry.error);
  if (open) cancel(open);
}

const cancel = ({ session, turnId }) =>
  daemon.ask("session.cancel", { session_id: session.id, turn_id: turnId }).catch((error) => announce(`${session.name}:`, explain(error)));

/** As `merge --all`: the oldest first, and on past one that fails. */
async function mergeEach() {
  batch.stage = "running";
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  for (const entry of batch.entries) {
    if (batch.stage === "running") await mergeOne(entry);
    else entry.isStopped = true;
  }
  removeEventListener("beforeunload", warn);
  batch.stage = "done";
  redraw?.();
}

async function mergeOne(entry) {
  const { id, name, target, last_turn: listed } = entry.session;
  // The person has confirmed this target, so it holds whichever branch is checked out.
  const order = { session_id: id, into: target, request_id: randomHex(16) };
  entry.isBegun = true;
  redraw?.();
  try {
    const now = daemon.find(id);
    if (!now?.ready_to_merge || now.last_turn?.id !== listed?.id) throw new Error("It has changed since it was listed, and was left alone.");
    entry.turnId = (await daemon.ask("session.start_merge", order)).turn_id;
    if (batch.stage === "stopping") cancel(entry);
    entry.result = await daemon.ask("session.merge", order); // A repeat waits for the first.
  } catch (error) {
    entry.error = error;
    entry.isStopped = batch.stage === "stopping" && error.reason === "other";
    if (!redraw) announce(`${name}:`, explain(error));
  }
}
