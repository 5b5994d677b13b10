// A modal dialog over a page. It goes when it is closed, or when the page does.

import { button, h, icon } from "./dom.js";

/** `signal` is aborted when it has gone. `open(...children)` shows it. */
export function dialog(selector, title, parent, pageSignal) {
  const closing = new AbortController();

  function open(...children) {
    const element = h(`dialog${selector}`, { "aria-labelledby": "dialog-title", closedby: "any", oninput, onclose },
      h("div.dialog-top", {},
        h("h2.clip", { id: "dialog-title" }, title),
        button(".text", icon("cross"), () => element.close(), { "aria-label": "Close" })),
      children);
    parent.appendChild(element).showModal();
  }

  /** Once something is typed, a stray click beside the dialog must not lose it. */
  function oninput({ currentTarget }) {
    currentTarget.setAttribute("closedby", "closerequest");
  }

  function onclose({ target }) {
    closing.abort();
    target.remove();
  }

  return { open, signal: AbortSignal.any([closing.signal, pageSignal]) };
}
