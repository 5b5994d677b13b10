// Removing a session: all that would be lost is listed, and only what was listed may go.

import { daemon } from "./daemon.js";
import { button, fill, h } from "./dom.js";
import { count, visible } from "./format.js";
import { guarded } from "./guard.js";

const HEADINGS = {
  turn: (size) => count(size, "open turn"),
  file: (size) => count(size, "unsaved file"),
  commit: (size) => count(size, "unmerged commit"),
  submodule: (size) => count(size, "unpushed submodule commit"),
};

export function removal(sessionId, problem) {
  const ask = (action, payload) => daemon.ask(action, { session_id: sessionId, ...payload });
  const element = h("div.dialog-end");
  const offer = button(".danger", "Remove session…", review);

  async function review() {
    problem.clear();
    const answer = await ask("session.losses").catch((error) => void problem.tell(error));
    if (answer) confirm(answer);
    return answer;
  }

  function keep() {
    problem.clear();
    fill(element, offer);
    offer.focus();
  }

  function confirm({ losses, refusal }) {
    if (refusal) {
      keep();
      return problem.tell({ message: `It cannot be removed: ${refusal}` });
    }
    const keepButton = button("", "Keep it", keep);
    fill(element,
      h("div.losses", { tabindex: 0 },
        h("p", {}, "Its history is deleted for good", losses.length ? ", and with it:" : "."),
        [...Map.groupBy(losses, (loss) => loss.kind)].map(lossList)),
      keepButton,
      guarded(".danger", losses.length ? "Remove anyway" : "Remove", () => remove(losses)));
    keepButton.focus();
  }

  async function remove(shown) {
    problem.clear();
    try {
      await ask("session.remove", { expect: shown });
      location.hash = "#/";
    } catch (error) {
      const now = error.code === "invalid_request" && (await review());
      if (!now) problem.tell(error);
      else if (!now.refusal) problem.tell({ message: "Nothing was removed, because more would be lost by now. Look again." });
    }
  }

  return fill(element, offer);
}

function lossList([kind, losses]) {
  return [
    h("h3", {}, HEADINGS[kind]?.(losses.length) ?? "Any work that git cannot tell of"),
    h("ul", {}, losses.map(({ name, detail }) => h("li", {}, visible(name), " ", h("span", {}, visible(detail ?? ""))))),
  ];
}
