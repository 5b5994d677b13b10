// The fields for a session's settings and a prompt's check: typed text in, the API's values out.

import { h } from "./dom.js";

const UNITS = { d: 86_400, h: 3600, m: 60, s: 1 };
const NUMBER = /^(\d+\.?\d*|\.\d+)$/;
const DURATION = /^(\d+(\.\d+)?[dhms] *)+$/;

// Each `read` returns NaN for text that it cannot read.
const duration = {
  wants: "a duration, such as 90s, 15m, 8h or 1h30m",
  read(text) {
    if (NUMBER.test(text)) return Number(text);
    if (!DURATION.test(text)) return NaN;
    return [...text.matchAll(/([\d.]+)([dhms])/g)].reduce((sum, [, size, unit]) => sum + size * UNITS[unit], 0);
  },
  write(seconds) {
    if (!seconds || !Number.isInteger(seconds)) return String(seconds);
    return Object.entries(UNITS).map(([unit, length]) => {
      const size = Math.floor(seconds / length);
      seconds %= length;
      return size ? size + unit : "";
    }).join("");
  },
};
const amount = { wants: "an amount, such as 5 or 2.50", inputmode: "decimal", read: (text) => (NUMBER.test(text) ? Number(text) : NaN) };
const whole = (least) => ({
  wants: `a whole number, ${least} or more`,
  inputmode: "numeric",
  read: (text) => (/^\d+$/.test(text) && Number(text) >= least ? Number(text) : NaN),
});
const code = { mono: true, read: (text) => text };
const tick = { isTick: true, cleared: false, read: () => true, write: (isOn) => (isOn ? "on" : "") };
const NO_AGENT = "-";
const agent = {
  choices: [["", "Default"], [NO_AGENT, "None"]],
  read: (text) => (text === NO_AGENT ? "" : text),
  write: (name) => name || NO_AGENT,
};
const list = {
  cleared: [],
  mono: true,
  lines: true,
  read: (text) => text.split("\n").map((line) => line.trim()).filter(Boolean),
  write: (lines) => lines.join("\n"),
};

const FIELDS = {
  until: { ...code, label: "Until this passes", placeholder: "Such as make test" },
  max_attempts: { ...whole(1), label: "Most checks", placeholder: "3" },
  instructions: { lines: true, read: (text) => text, label: "Instructions", placeholder: "For every turn, such as: Be brief." },
  retry_for: { ...duration, label: "Retry for" },
  fallback: { ...agent, label: "Fallback" },
  max_cost: { ...amount, label: "Cost cap" },
  max_tokens: { ...whole(0), label: "Token cap" },
  max_plan: { ...amount, label: "Plan cap (%)" },
  allow: { ...list, label: "Allow rules", placeholder: "One a line: edit(src/**)" },
  deny: { ...list, label: "Deny rules", placeholder: "One a line: shell(rm *)" },
  into: { ...code, label: "Target", placeholder: "The branch to merge into" },
  base: { ...code, label: "Base", placeholder: "The target, or HEAD" },
  setup: { ...code, lines: true, label: "Setup command", placeholder: "Such as npm ci" },
  protect: { ...list, label: "Protected files", placeholder: "One a line: tests/**" },
  auto_merge: { ...tick, label: "Merge automatically" },
  squash: { ...tick, label: "As one commit" },
};
const OTHER_LABELS = { cwd: "Folder", name: "Name", message: "Message" };

export const CHECK = ["until", "max_attempts"];
const LIMITS = ["retry_for", "fallback", "max_cost", "max_tokens", "max_plan"];
export const SETTINGS = ["instructions", ...LIMITS, "allow", "deny"];
export const MERGING = ["protect", "auto_merge", "squash"];
const LIMITS_HINT = "A duration is written as 8h or 1h30m. The fallback takes over when a plan is used up. An empty limit is left to config.toml, and 0 turns it off.";

/** The API says which fields its message names. It spells them as JSON does, or as flags. */
export function withLabels(message, names) {
  return names.reduce((text, name) => {
    const label = FIELDS[name]?.label ?? OTHER_LABELS[name];
    return label ? text.replace(`--${name.replaceAll("_", "-")}`, `“${label}”`).replace(new RegExp(`\\b${name}\\b`), `“${label}”`) : text;
  }, message);
}

let lastId = 0;

export const field = (label, control, hint) => h("div.field", {}, h("label", { for: control.id }, label), control, hint);

/** Some of the fields, which begin with these texts. */
export class Options {
  #controls = new Map();

  constructor(names, texts = {}) {
    for (const name of names) {
      const { mono, lines, choices, isTick, placeholder, inputmode } = FIELDS[name];
      const control = h(choices ? "select" : `${lines ? "textarea" : "input"}${mono ? ".mono" : ""}`, {
        id: `option-${++lastId}`, type: isTick && "checkbox", rows: lines && 2, placeholder, inputmode,
        autocomplete: "off", autocapitalize: "off", spellcheck: "false", oninput: () => (control.ariaInvalid = null),
      }, choices?.map(([value, label]) => h("option", { value }, label)));
      this.#controls.set(name, control);
      this.set(name, texts[name] ?? "");
    }
  }

  get texts() {
    return Object.fromEntries(Array.from(this.#controls, ([name, control]) => [name, textIn(control)]));
  }

  get isEmpty() {
    return Object.values(this.texts).every((text) => !text.trim());
  }

  row(selector, names) {
    return h(`div.option-row${selector}`, {}, names.map((name) => {
      const [{ label, isTick }, control] = [FIELDS[name], this.#controls.get(name)];
      return isTick ? h("label.check", {}, control, label) : field(label, control);
    }));
  }

  /** The rows of `SETTINGS`. */
  settingRows() {
    return [this.row("", ["instructions"]), this.row(".limits", LIMITS), h("p.hint", {}, LIMITS_HINT), this.row("", ["allow", "deny"])];
  }

  set(name, text) {
    if (FIELDS[name].choices) this.offer(name, [text]);
    Object.assign(this.#controls.get(name), FIELDS[name].isTick ? { checked: Boolean(text) } : { value: text });
  }

  /** Add to a field's choices. */
  offer(name, values) {
    const control = this.#controls.get(name);
    const offered = Array.from(control.options, (option) => option.value);
    control.append(...values.filter((value) => !offered.includes(value)).map((value) => h("option", { value }, value)));
  }

  /** The values of the fields that are filled in. It throws for the first that cannot be read. */
  read(names = this.#controls.keys()) {
    const values = {};
    for (const name of names) {
      const text = textIn(this.#controls.get(name)).trim();
      if (!text) continue;
      values[name] = FIELDS[name].read(text.toWellFormed());
      if (Number.isNaN(values[name]) || values[name] === Infinity) this.refuse(name, `must be ${FIELDS[name].wants}, not “${text.slice(0, 80)}”.`);
    }
    if (values.max_attempts && !values.until) this.refuse("max_attempts", "needs a command to check with.");
    return values;
  }

  /** Bring the person to a field that is at fault, if it is one of these. */
  point(name) {
    const control = this.#controls.get(name);
    if (!control) return;
    control.closest("details")?.setAttribute("open", "");
    control.ariaInvalid = true;
    control.focus();
  }

  /** Throw an error that names the field. */
  refuse(name, why) {
    this.point(name);
    throw new Error(`“${FIELDS[name].label}” ${why}`);
  }
}

const textIn = (control) => (control.type === "checkbox" ? tick.write(control.checked) : control.value);

/** What the API takes for a field that has been emptied. */
export const cleared = (name) => FIELDS[name].cleared ?? "";

/** A session's settings, as a person would type them. */
export function textsOf(session, names) {
  const write = (name) => (FIELDS[name].write ?? String)(session[name]).replace(/\r\n?/g, "\n"); // As a text box does.
  return Object.fromEntries(names.map((name) => [name, session[name] === null ? "" : write(name)]));
}
