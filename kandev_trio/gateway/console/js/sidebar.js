// The list of sessions, with those that need a person first.

import { daemon } from "./daemon.js";
import { arrange, button, h, icon, show } from "./dom.js";
import * as format from "./format.js";

const FILTER_FROM = 2;
const MOST_ROWS = 200;
const GROUPS = ["Needs you", "Running", "Waiting", "Recent", "Archived"];

function groupOf(session) {
  if (session.archived) return 4;
  if (format.needsPerson(session)) return 0;
  if (session.state !== "running") return 3;
  return session.retry_at || session.waiting ? 2 : 1;
}

const asks = (session) => Math.sign(session.pending_permissions.length);
// Running sessions are ordered by what does not change, or they would trade places under the pointer.
const sortKey = (session) => (session.state === "running" ? session.created_at : session.updated_at);

function searchText(session) {
  const { name, title, task, agent, machine, cwd, origin, branch, target, state, unfinished } = session;
  const { label, size } = format.work(session) ?? {};
  const prompts = unfinished.map((turn) => turn.task ?? turn.prompt);
  return [name, title, task, agent, machine, origin ?? cwd, branch, target, state, format.status(session).label, label, size, ...prompts]
    .join("\n").toLowerCase();
}

const hasAll = (text, words) => words.every((word) => text.includes(word));

export const sessionHref = (session) => `#/sessions/${encodeURIComponent(session.id)}`;

export function sidebar() {
  let rows = new Map();
  let currentId = null;
  let showsArchived = false;
  const groups = GROUPS.map((name) => {
    const [size, list] = [h("span.size"), h("ul")];
    return { size, list, element: h("section", {}, h("h2", {}, name, size), list) };
  });
  const note = h("p.list-note");
  const total = h("span.total");
  const archived = button(".text", "", () => {
    showsArchived = !showsArchived;
    update(currentId);
  });
  const foot = h("div.sidebar-end", {}, total, archived);
  const filter = h("input", {
    type: "search",
    placeholder: "Filter sessions",
    "aria-label": "Filter sessions",
    oninput: () => update(currentId),
  });
  const review = h("a.review-link", { href: "#/review" });
  const element = h("nav.sidebar", { "aria-label": "Sessions", tabindex: -1 },
    h("div.sidebar-top", {},
      h("a.brand", { href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "kandev-trio"),
      h("a.button", { href: "#/new", "aria-label": "New session" }, icon("plus"), "New")),
    review,
    filter,
    h("div.groups", {}, groups.map((group) => group.element), note),
    foot);

  function update(id) {
    currentId = id;
    const sessions = [...daemon.sessions.values(), ...(showsArchived ? daemon.archived.values() : [])];
    filter.hidden = sessions.length < FILTER_FROM && !filter.value;
    const ready = sessions.filter((session) => session.ready_to_merge).length;
    show(review, ready, () => [icon("clock"), "Last night", ready > 0 && h("span.row-side", {}, `${ready} ready to merge`)]);
    review.hidden = !daemon.sessions.size && !daemon.archived.size;
    review.ariaCurrent = location.hash === review.hash ? "page" : null;
    const wanted = filter.value.toLowerCase().match(/\S+/g);
    const found = sessions
      .filter((session) => !wanted || hasAll(searchText(session), wanted))
      .sort((a, b) => groupOf(a) - groupOf(b) || asks(b) - asks(a) || (sortKey(a) < sortKey(b) ? 1 : -1));
    const listed = found.slice(0, MOST_ROWS);
    rows = new Map(listed.map((session) => [session.id, row(session, rows.get(session.id), session.id === id)]));
    groups.forEach((group, index) => {
      const members = listed.filter((session) => groupOf(session) === index);
      group.element.hidden = !members.length;
      group.size.textContent = found.filter((session) => groupOf(session) === index).length;
      arrange(group.list, members.map((session) => rows.get(session.id)));
    });
    const cost = format.totalCost(found);
    total.textContent = cost && `Total cost ${cost}`;
    archived.textContent = showsArchived ? "Hide archived" : `Show ${daemon.archived.size} archived`;
    archived.hidden = !daemon.archived.size;
    foot.hidden = !cost && archived.hidden;
    note.textContent = "";
    if (!found.length) note.textContent = wanted ? "No session matches." : "No sessions yet.";
    if (found.length > MOST_ROWS) note.textContent = `Filter to find ${found.length - MOST_ROWS} older ones.`;
  }

  return { element, update };
}

/** A session's list item, which is `existing` brought up to date if there is one. */
export function row(session, existing, current) {
  const item = existing ?? h("li", {}, h("a.row", { href: sessionHref(session) }));
  const { name, agent, updated_at: at } = session;
  const cwd = session.origin ?? session.cwd;
  const status = format.status(session);
  const topic = format.task(session);
  const work = format.work(session);
  const age = status.tone === "running" ? "now" : format.ago(at);
  const cost = format.cost(session.usage);
  const queued = session.open_turns.length > 1 ? ` · ${session.open_turns.length - 1} queued` : "";
  item.firstChild.ariaCurrent = current ? "page" : null;
  show(item.firstChild, [status, topic, work, age, cost, queued, cwd], () => [
    h(`span.row-icon.tone-${status.tone}`, {}, icon(status.icon)),
    h("span.row-head", {},
      h("span.row-name.clip", {}, name),
      work && h("span.row-work", {}, work.size, " ", h(`span.tone-${work.tone}`, {}, work.label))),
    h("time.row-side", { datetime: at, title: `Last activity: ${format.clock(at)}` }, age),
    topic && h("span.row-topic.clip", { title: topic }, topic),
    h("span.row-facts.clip", { title: cwd },
      h(`span.tone-${status.tone}`, {}, status.label), queued, ` · ${agent}${format.onMachine(session)} · ${format.folderName(cwd)}`),
    h("span.row-side", {}, cost),
  ]);
  return item;
}
