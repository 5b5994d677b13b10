// A modal dialog over a page. It goes when it is closed, or when the page does.

import { explain, problemLine } from "./advice.js";
import { button, h, icon } from "./dom.js";
import { announce } from "./notices.js";

/**
 * `open(...children)` shows it, and `signal` is aborted when it has gone. From then on, `problem` tells above the page.
 * While `isEdited()`, the first try to close it only warns.
 */
export function dialog(selector, title, parent, pageSignal, isEdited = () => false) {
  const closing = new AbortController();
  const signal = AbortSignal.any([closing.signal, pageSignal]);
  const line = problemLine(signal);
  const problem = { ...line, tell: (error) => (signal.aborted ? announce(`${title}:`, explain(error)) : line.tell(error)) };
  const element = h(`dialog${selector}`, { "aria-labelledby": "dialog-title", closedby: "any", oninput, oncancel, onclose });
  const close = () => element.close();
  let hasWarned = false;

  function open(...children) {
    element.append(
      h("div.dialog-top", {},
        h("h2.clip", { id: "dialog-title" }, title),
        button(".text", icon("cross"), () => mayClose() && close(), { "aria-label": "Close" })),
      ...children);
    parent.appendChild(element).showModal();
  }

  function mayClose() {
    if (hasWarned || !isEdited()) return true;
    hasWarned = true;
    line.tell({ message: "What you have changed is not saved. Close again to discard it." });
    return false;
  }

  /** Once something is typed, a stray click beside the dialog must not lose it. */
  function oninput() {
    element.setAttribute("closedby", "closerequest");
    hasWarned = false;
  }

  function oncancel(event) {
    if (!mayClose()) event.preventDefault();
  }

  function onclose() {
    closing.abort();
    element.remove();
  }

  return { open, close, signal, problem };
}
