// Command output as a terminal would leave it: progress overwritten, colours kept, other codes gone.

import { h } from "./dom.js";

const CONTROL = /[\0-\x08\x0b-\x1f\x7f]/;
// A sequence may be unfinished, because output arrives in pieces.
const TOKEN = new RegExp([
  /(?<text>[^\0-\x08\n-\x1f\x7f]+)/,
  /\x1b\[(?<parameters>[0-?]*)[ -/]*(?<command>[@-~]?)/,
  /\x1b[\]P^_][^\x07\x1b\n]*/, // A window's title, a link's address and the like.
  /\x1b[ -/]*[0-~]?/,
  /[^]/,
].map(({ source }) => source).join("|"), "g");
// A few bytes must not be able to ask for a huge line.
const LAST_COLUMN_TO_JUMP_TO = 200;
// Black and white would vanish in one theme or the other, so they are the page's own colours.
const COLOURS = ["dim", "red", "green", "yellow", "blue", "magenta", "cyan", ""];

class Screen {
  lines = [{ characters: [], styles: [] }];
  #row = 0;
  #column = 0;
  #colour = "";
  #weight = "";

  write(text) {
    const { characters, styles } = this.lines[this.#row];
    const style = [this.#colour, this.#weight].filter(Boolean).map((name) => `.ansi-${name}`).join("");
    while (characters.length < this.#column) styles[characters.push(" ") - 1] = "";
    for (const character of text) {
      characters[this.#column] = character;
      styles[this.#column++] = style;
    }
  }

  control(character) {
    if (character === "\b") this.#column = Math.max(0, this.#column - 1);
    if (character === "\r" || character === "\n") this.#column = 0;
    if (character === "\n") this.lines[++this.#row] ??= { characters: [], styles: [] };
  }

  command(letter, numbers) {
    const count = numbers[0] || 1;
    if (letter === "m") this.#setStyle(numbers);
    if (letter === "A" || letter === "F") this.#row = Math.max(0, this.#row - count);
    if (letter === "B" || letter === "E") this.#row = Math.min(this.lines.length - 1, this.#row + count);
    if (letter === "E" || letter === "F") this.#column = 0;
    if (letter === "C") this.#column = Math.max(this.#column, Math.min(this.#column + count, LAST_COLUMN_TO_JUMP_TO));
    if (letter === "D") this.#column = Math.max(0, this.#column - count);
    if (letter === "G") this.#column = Math.min(count - 1, LAST_COLUMN_TO_JUMP_TO);
    if (letter === "K") this.#eraseInLine(numbers[0]);
    // Clearing the whole screen erases nothing here, as in a terminal's scrollback.
    if (letter === "J" && numbers[0] === 0) {
      this.#eraseInLine(0);
      this.lines.length = this.#row + 1;
    }
  }

  #eraseInLine(mode) {
    const { characters } = this.lines[this.#row];
    if (mode === 1) characters.fill(" ", 0, Math.min(this.#column, LAST_COLUMN_TO_JUMP_TO) + 1);
    else characters.length = mode === 2 ? 0 : Math.min(characters.length, this.#column);
    if (mode === 2) this.#column = Math.min(this.#column, LAST_COLUMN_TO_JUMP_TO);
  }

  #setStyle(codes) {
    for (let index = 0; index < codes.length; index++) {
      const code = codes[index];
      if (code === 0 || code === 38 || code === 39) this.#colour = "";
      if (code === 0 || code === 22) this.#weight = "";
      if (code === 1 || code === 2) this.#weight = code === 1 ? "bold" : "dim";
      if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) this.#colour = COLOURS[code % 10];
      if (code === 38 && codes[index + 1] === 5 && codes[index + 2] < 16) this.#colour = COLOURS[codes[index + 2] % 8];
      if (code === 38 || code === 48) index += codes[index + 1] === 5 ? 2 : 4;
    }
  }
}

/** `{text, runs}`: what is left on the screen, and the `{start, style}` at which each style begins. */
export function terminal(output) {
  if (!CONTROL.test(output)) return { text: output.trimEnd(), runs: [{ start: 0, style: "" }] };
  const screen = new Screen();
  for (const { 0: token, groups: { text, parameters, command } } of output.matchAll(TOKEN)) {
    if (text) screen.write(text);
    else if (command) screen.command(command, parameters.split(";").map(Number));
    else screen.control(token);
  }
  let text = "";
  const runs = [{ start: 0, style: "" }];
  for (const { characters, styles } of screen.lines) {
    characters.forEach((character, column) => {
      if (styles[column] !== runs.at(-1).style) runs.push({ start: text.length, style: styles[column] });
      text += character;
    });
    text += "\n";
  }
  return { text: text.trimEnd(), runs };
}

/** The nodes for the text between `from` and `to`. */
export function coloured({ text, runs }, from, to) {
  return runs.flatMap(({ start, style }, index) => {
    const part = text.slice(Math.max(start, from), Math.min(runs[index + 1]?.start ?? to, to));
    return part ? [style ? h(`span${style}`, {}, part) : part] : [];
  });
}
