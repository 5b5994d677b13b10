// Removing or archiving a session: all that would be lost is listed, and only what was listed may go.

import { daemon } from "./daemon.js";
import { button, fill, h, icon } from "./dom.js";
import { count, visible } from "./format.js";
import { guarded } from "./guard.js";
import { announce } from "./notices.js";

const HEADINGS = {
  turn: (size) => count(size, "open turn"),
  file: (size) => count(size, "unsaved file"),
  commit: (size) => count(size, "unmerged commit"),
  submodule: (size) => count(size, "unpushed submodule commit"),
  unfetched: () => "Any work that has not come back from its machine or sandbox",
};

const REMOVE = {
  action: "session.remove", verb: "Remove", doing: "Removing…", done: "removed", style: ".danger",
  warning: (losing) => `Its history is deleted for good${losing ? ", and with it:" : "."}`,
};
const ARCHIVE = {
  action: "session.archive", verb: "Archive", doing: "Archiving…", done: "archived", style: "",
  warning: (losing, { origin }) =>
    `Its history is kept, but it takes no more prompts${origin ? ", and its worktree is deleted" : ""}.${losing ? " This is lost:" : ""}`,
};

export function removal(session, problem) {
  const ask = (action, payload) => daemon.ask(action, { session_id: session.id, ...payload });
  const element = h("div.dialog-end");
  const ways = session.archived ? [REMOVE] : [ARCHIVE, REMOVE];
  const offers = new Map(ways.map((way) => [way, button(way.style, `${way.verb} session…`, () => review(way))]));

  async function review(way) {
    problem.clear();
    const answer = await ask("session.losses").catch((error) => void problem.tell(error));
    if (answer) confirm(way, answer);
    return answer;
  }

  function keep(way) {
    problem.clear();
    fill(element, ...offers.values());
    offers.get(way).focus();
  }

  function confirm(way, { losses, refusal }) {
    if (refusal) {
      keep(way);
      return problem.tell({ message: `It cannot be ${way.done}: ${refusal}` });
    }
    const keepButton = button("", "Keep it", () => keep(way));
    fill(element,
      h("div.losses", { tabindex: 0 },
        h("p", {}, way.warning(losses.length > 0, session)),
        [...Map.groupBy(losses, (loss) => loss.kind)].map(lossList)),
      keepButton,
      guarded(".danger", losses.length ? `${way.verb} anyway` : way.verb, () => remove(way, losses)));
    keepButton.focus();
  }

  async function remove(way, shown) {
    const route = location.hash;
    problem.clear();
    // It cannot be called off, so no button is left that seems to.
    fill(element, h("p.progress", { tabindex: -1 }, icon("spinner"), `${way.doing} Closing this does not stop it.`)).firstChild.focus();
    try {
      const { left, trash } = await ask(way.action, { expect: shown });
      if (left) announce("Not all was deleted.", visible(left));
      if (trash) announce(`${session.name} is ${way.done}.`, "The files that git ignores are kept for seven days in ", h("code", {}, visible(trash)), ".");
      if (location.hash === route) location.hash = "#/";
    } catch (error) {
      keep(way);
      const now = error.code === "invalid_request" && (await review(way));
      if (now?.refusal) return; // `review` has told it.
      const losesMore = now && error.reason === "would_lose_work";
      problem.tell(losesMore ? { message: `Nothing was ${way.done}, because more would be lost by now. Look again.` } : error);
    }
  }

  return fill(element, ...offers.values());
}

function lossList([kind, losses]) {
  return [
    h("h3", {}, HEADINGS[kind]?.(losses.length) ?? "Any work that git could not list"),
    h("ul", {}, losses.map(({ name, detail }) => h("li", {}, visible(name), " ", h("span", {}, visible(detail ?? ""))))),
  ];
}
