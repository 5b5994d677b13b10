// What the answer to a permission request amounts to, and the words for it.

import { visible } from "./format.js";

const DECIDERS = { user: " by you", policy: " by policy", timeout: " after no answer", nobody: ": nobody could be asked" };

const chosen = ({ request, answer }) => request.options.find((option) => option.option_id === answer.option_id);
const chosenKind = (permission) => chosen(permission)?.kind;

export const allows = (permission) => Boolean(chosenKind(permission)?.startsWith("allow"));

export function verdict(permission) {
  const [kind, { by, rule }] = [chosenKind(permission), permission.answer];
  if (!kind && by !== "rule" && !(by in DECIDERS)) return "Not answered";
  if (permission.request.payload.kind === "question" && allows(permission)) {
    return `Answered “${visible(chosen(permission).name)}”`;
  }
  const always = kind?.endsWith("always") ? " always" : "";
  const who = rule && by === "rule" ? ` by the rule ${visible(rule)}` : DECIDERS[by] ?? ` by ${by}`;
  return allows(permission) ? `Allowed${always}${by === "user" ? "" : who}` : `Denied${always}${who}`;
}
