// A message has no length limit, so it is shown in pieces, each of which is cheap to parse and draw.
// A piece is parsed behind its `opener`: the lines that reopen the lists, code or table that it begins in.

const MOST_CHARACTERS = 8000;
const LONGEST_OPENER = 2000;
const MOST_DEFINITIONS = 500;
const LINE = /^(?<margin>[ \t>]*)(?<marker>(?:[-*+]|\d{1,9}[.)])(?: +|$))?(?<body>.*)/s;
const FENCE = /^(`{3,}|~{3,})(.*)/s;
const UNDERLINE = /^(?=.*\|)(?=.*-)[-:|\s]+$/s;
const DEFINITION = /^(\[[^\]]+\]): *\S/;

/** What is open after each line. It knows only as much of Markdown as a cut needs. */
class Blocks {
  /** Of each list item, outermost first: the column of its `content`, and its `opener`. */
  items = [];
  fence = null;
  /** The head of a table. */
  table = "";
  definitions = [];
  #previous = "";

  /** Take a line. Return how good a cut before it is, 0 being best, and what the rest would begin in. */
  read(line) {
    const { margin, marker = "", body } = line.match(LINE).groups;
    const [indent, quotes] = [margin.replaceAll("\t", "    ").length, margin.split(">").length];
    const [isBlank, previous] = [!marker && !body.trim(), this.#previous];
    const [, marks, info] = body.match(FENCE) ?? [];
    const { fence } = this;
    this.#previous = line;
    if (fence && (quotes < fence.quotes || (!isBlank && indent < this.items.at(-1)?.content))) this.fence = null;
    if (this.fence) {
      const cut = this.#cut(2);
      const couldClose = !marker && quotes === fence.quotes && indent <= fence.indent + 3;
      if (couldClose && marks?.startsWith(fence.marks) && !info.trim()) this.fence = null;
      return { ...cut, rank: this.fence ? 2 : 3 };
    }
    if (isBlank || marker || marks) this.table = "";
    if (isBlank) return this.#cut(3);
    while (indent < this.items.at(-1)?.content) this.items.pop();
    const beginsBlock = marker || !previous.trim();
    const isUnderline = !this.table && previous.includes("|") && UNDERLINE.test(body);
    const cut = this.#cut(beginsBlock ? Math.min(this.items.length, 1) : isUnderline ? 3 : 2);
    const content = indent + marker.length;
    if (marker) this.items.push({ content, opener: `${margin}${marker.trim()}\n` });
    if (isUnderline) this.table = `${previous}\n${line}\n`;
    if (marks && !(marks[0] === "`" && info.includes("`"))) {
      this.fence = { marks, quotes, indent: content, opener: `${margin}${" ".repeat(marker.length)}${marks}\n` };
    }
    if (!marker && indent < 4 && DEFINITION.test(body)) this.definitions.push(body);
    return cut;
  }

  #cut(rank) {
    const opener = this.items.map((item) => item.opener).join("") + (this.fence?.opener ?? this.table);
    return opener.length > LONGEST_OPENER ? { rank: 3, opener: "", depth: 0 } : { rank, opener, depth: this.items.length };
  }
}

function blocksAfter(lines) {
  const blocks = new Blocks();
  for (const line of lines) blocks.read(line);
  return blocks;
}

/**
 * If the piece is too long, shorten it and return the rest: `{text, opener, depth}`, where `depth`
 * counts the list items in the opener. The cuts do not depend on the chunks in which the text came.
 */
export function splitPiece(piece) {
  if (piece.text.length <= MOST_CHARACTERS) return null;
  const head = piece.text.slice(0, MOST_CHARACTERS);
  const blocks = blocksAfter(piece.opener.split("\n").slice(0, -1));
  let [best, start] = [null, 0];
  for (const line of head.split("\n")) {
    const cut = { ...blocks.read(line), at: start };
    start += line.length + 1;
    const isWhole = start <= head.length;
    if (cut.at > MOST_CHARACTERS / 8 && (!best || (isWhole && cut.rank <= best.rank))) best = cut;
  }
  // One line fills the piece.
  const wholeCharacters = head.length - (/[\ud800-\udbff]$/.test(head) ? 1 : 0);
  const space = head.lastIndexOf(" ") + 1;
  const { at, opener, depth } = best ?? {
    at: space > MOST_CHARACTERS / 8 ? space : wholeCharacters, opener: blocks.fence ? `${blocks.fence.marks}\n` : "", depth: 0,
  };
  const rest = { text: piece.text.slice(at), opener, depth };
  piece.text = head.slice(0, at);
  return rest;
}

const defined = new WeakMap();

function definitionsIn(piece) {
  if (defined.get(piece)?.version !== piece.version) {
    const lines = piece.text.includes("]:") ? blocksAfter((piece.opener + piece.text).split("\n")).definitions : [];
    defined.set(piece, { version: piece.version, lines });
  }
  return defined.get(piece).lines;
}

/** The Markdown of one of a message's `pieces`. Any of them may define its links. */
export function sourceOf(piece, pieces) {
  const text = piece.text.toLowerCase();
  const definitions = pieces.filter((each) => each !== piece).flatMap(definitionsIn).slice(0, MOST_DEFINITIONS);
  const used = definitions.filter((line) => text.includes(line.match(DEFINITION)[1].toLowerCase()));
  return (used.length ? `${used.join("\n").slice(0, MOST_CHARACTERS)}\n\n` : "") + piece.opener + piece.text;
}
