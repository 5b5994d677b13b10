// The fields for instructions, retries, caps, rules, checks and worktrees: typed text in, the API's values out.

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
const rules = {
  mono: true,
  lines: true,
  read: (text) => text.split("\n").map((line) => line.trim()).filter(Boolean),
  write: (list) => list.join("\n"),
};

const FIELDS = {
  until: { ...code, label: "Until this passes", placeholder: "Such as make test" },
  max_attempts: { ...whole(1), label: "Most checks", placeholder: "3" },
  instructions: { lines: true, read: (text) => text, label: "Instructions", placeholder: "For every turn, such as: Be brief." },
  retry_for: { ...duration, label: "Retry for" },
  max_cost: { ...amount, label: "Cost cap" },
  max_tokens: { ...whole(0), label: "Token cap" },
  max_plan: { ...amount, label: "Plan cap (%)" },
  allow: { ...rules, label: "Allow rules", placeholder: "One a line: edit(src/**)" },
  deny: { ...rules, label: "Deny rules", placeholder: "One a line: shell(rm *)" },
  base: { ...code, label: "Base", placeholder: "HEAD" },
  setup: { ...code, label: "Setup command", placeholder: "Such as npm ci" },
};

export const CHECK = ["until", "max_attempts"];
export const INSTRUCTIONS = ["instructions"];
export const LIMITS = ["retry_for", "max_cost", "max_tokens"];
export const RULES = ["allow", "deny"];
export const WORKTREE = ["base", "setup"];
export const LIMITS_HINT =
  "A duration is written as 8h or 1h30m. An empty limit is left to config.toml, and 0 turns it off. A cap can be overshot by one turn.";

let lastId = 0;

export const field = (label, control, hint) => h("div.field", {}, h("label", { for: control.id }, label), control, hint);

/** Some of the fields, which begin with these texts. */
export class Options {
  #controls = new Map();

  constructor(names, texts = {}) {
    for (const name of names) {
      const { mono, lines, placeholder, inputmode } = FIELDS[name];
      const control = h(`${lines ? "textarea" : "input"}${mono ? ".mono" : ""}`, {
        id: `option-${++lastId}`, rows: lines && 2, placeholder, inputmode, autocomplete: "off", autocapitalize: "off", spellcheck: "false",
        oninput: () => (control.ariaInvalid = null),
      });
      control.value = texts[name] ?? "";
      this.#controls.set(name, control);
    }
  }

  get texts() {
    return Object.fromEntries(Array.from(this.#controls, ([name, control]) => [name, control.value]));
  }

  get isEmpty() {
    return Object.values(this.texts).every((text) => !text.trim());
  }

  row(selector, names) {
    return h(`div.option-row${selector}`, {}, names.map((name) => field(FIELDS[name].label, this.#controls.get(name))));
  }

  set(name, text) {
    this.#controls.get(name).value = text;
  }

  /** The values of the fields that are filled in. It throws for the first that cannot be read. */
  read(names = this.#controls.keys()) {
    const values = {};
    for (const name of names) {
      const text = this.#controls.get(name).value.trim();
      if (!text) continue;
      values[name] = FIELDS[name].read(text.toWellFormed());
      if (Number.isNaN(values[name]) || values[name] === Infinity) this.refuse(name, `must be ${FIELDS[name].wants}, not “${text.slice(0, 80)}”.`);
    }
    if (values.max_attempts && !values.until) this.refuse("max_attempts", "needs a command to check with.");
    return values;
  }

  /** Bring the person to the field, and throw an error that names it. */
  refuse(name, why) {
    const control = this.#controls.get(name);
    control.closest("details")?.setAttribute("open", "");
    control.ariaInvalid = true;
    control.focus();
    throw new Error(`${FIELDS[name].label} ${why}`);
  }
}

/** A session's settings, as a person would type them. */
export function textsOf(session, names) {
  return Object.fromEntries(names.map((name) => [name, session[name] === null ? "" : (FIELDS[name].write ?? String)(session[name])]));
}
