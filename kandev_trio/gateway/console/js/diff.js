// Changes to a file, as the rows of a unified diff.

import { diffArrays } from "../vendor/jsdiff/diff/array.js";
import { h } from "./dom.js";
import { count, visible } from "./format.js";

const CONTEXT = 3;
const PATIENCE_MS = 50;
const SIGNS = { added: "+", removed: "−", same: " ", gap: " " };

const known = new WeakMap();
// Marks a last line that lacks the newline which the other text has. No line can hold it.
const UNENDED = "\n";
export const NO_NEWLINE = { kind: "gap", text: "No newline at the end" };

/** `[{kind, text}]`, with long unchanged stretches left out. */
export function diffRows(diff) {
  if (!known.has(diff)) known.set(diff, compare(...linesOf([diff.old_text ?? "", diff.new_text])).flatMap(noteUnended));
  return known.get(diff);
}

function linesOf(texts) {
  const oneIsEnded = texts.some((text) => text.endsWith("\n"));
  // Both may be parts of a file, whose last lines end as the others do.
  const ending = texts.some((text) => text.includes("\r\n")) && !texts.some((text) => /(?<!\r)\n/.test(text)) ? "\r" : "";
  return texts.map((text) => {
    const lines = text.split("\n");
    const last = lines.pop();
    return last ? [...lines, last + (oneIsEnded ? UNENDED : ending)] : lines;
  });
}

function noteUnended(row) {
  if (!row.text.endsWith(UNENDED)) return row;
  return [{ ...row, text: row.text.slice(0, -1) }, NO_NEWLINE];
}

function compare(before, after) {
  const rewritten = [{ removed: true, value: before }, { added: true, value: after }];
  const parts = diffArrays(before, after, { timeout: PATIENCE_MS }) ?? rewritten;
  return parts.flatMap(({ added, removed, value }, index) => {
    const rows = value.map((text) => ({ kind: added ? "added" : removed ? "removed" : "same", text }));
    const [head, tail] = [index > 0 ? CONTEXT : 0, index < parts.length - 1 ? CONTEXT : 0];
    const skipped = rows.length - head - tail;
    if (added || removed || skipped < 2) return rows;
    const gap = { kind: "gap", text: count(skipped, "unchanged line") };
    return [...rows.slice(0, head), gap, ...rows.slice(head + skipped)];
  });
}

/** Carriage returns are spelled out, unless every line ends in one. That is said once. */
function withoutCrlf(rows) {
  const lines = rows.filter((row, index) => row.kind !== "gap" && rows[index + 1] !== NO_NEWLINE);
  if (!lines.length || !lines.every((row) => row.text.endsWith("\r"))) return rows;
  return [{ kind: "gap", text: "Lines end in CRLF" }, ...rows.map((row) => ({ ...row, text: row.text.replace(/\r$/, "") }))];
}

export function diffView(rows) {
  return h("div.diff", { tabindex: 0 }, withoutCrlf(rows).map(({ kind, text }) =>
    h(`div.${kind}`, {}, h("span.sign", {}, SIGNS[kind]), h("span", {}, visible(text)))));
}

export function diffSize(diffs) {
  const rows = diffs.flatMap(diffRows);
  const total = (kind) => rows.filter((row) => row.kind === kind).length;
  return plusMinus(total("added"), total("removed"));
}

export const plusMinus = (added, removed) => [h("span.plus", {}, `+${added}`), " ", h("span.minus", {}, `−${removed}`)];
