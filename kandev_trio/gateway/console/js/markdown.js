// Markdown from agents is hostile. The parser only finds tokens; the nodes are made here, from text.

import { Lexer, Tokenizer } from "../vendor/marked/marked.esm.js";
import { h, refill } from "./dom.js";
import { decodeEntities } from "./entities.js";

// The parser's time grows faster than the count of these in one paragraph, item or cell.
const MARKS = /[*_[~]/g;
const MOST_MARKS = 400;
const MOST_CELLS = 5000;
const LINE_BREAK = /^\s*<br\s*\/?>/i;
// Digits after the colon are a line number, as in `lease.py:12`.
const SCHEME = /^[a-z][a-z\d+.-]*:(?!\d)/i;

const plain = (raw) => ({ type: "html", block: true, raw });

class CarefulLexer extends Lexer {
  inlineTokens(source, tokens = []) {
    if ((source.match(MARKS)?.length ?? 0) <= MOST_MARKS) return super.inlineTokens(source, tokens);
    tokens.push({ type: "verbatim", raw: source });
    return tokens;
  }
}

class CarefulTokenizer extends Tokenizer {
  /** A `<br>` that begins a line must not turn the lines after it into a block of HTML. */
  html(source) {
    return LINE_BREAK.test(source) ? undefined : super.html(source);
  }

  /** The parser pads short rows without limit, and drops what long rows have in excess. Such tables stay text. */
  table(source) {
    const [raw, , underline = ""] = this.rules.block.table.exec(source) ?? [];
    if (!/[:|]/.test(underline)) return undefined; // No table: dashes alone underline a heading.
    const widths = raw.trim().split("\n").map(cellsIn);
    const cells = widths[0] * widths.length;
    return cells > Math.min(MOST_CELLS, raw.length) || Math.max(...widths) > widths[0] ? plain(raw) : super.table(source);
  }
}

const cellsIn = (line) => line.trim().replace(/\\./g, "x").replace(/^\||\|$/g, "").split("|").length;

/** Returns a function that shows text in `element`, as it grows. */
export function markdownIn(element) {
  return (text) => {
    try {
      refill(element, parse(text).map(render));
    } catch {
      refill(element, h("p.plain", {}, text)); // Nested deeper than the stack.
    }
  };
}

function parse(text) {
  const prose = text.replace(/^```[^]*?(^```|$(?![^]))/gm, "");
  // Quotes are parsed again at each depth.
  const quoteMarks = (part) => (part.match(/^[-*+>\d.) \t]+/gm) ?? []).join("").split(">").length - 1;
  if (prose.split("\n\n").some((part) => quoteMarks(part) > MOST_MARKS)) return [plain(text)];
  return new CarefulLexer({ gfm: true, breaks: true, tokenizer: new CarefulTokenizer() }).lex(text);
}

const children = (token) => token.tokens.map(render);
const wrap = (tag) => (token) => h(tag, {}, children(token));

const RENDERERS = {
  paragraph: wrap("p"),
  blockquote: wrap("blockquote"),
  strong: wrap("strong"),
  em: wrap("em"),
  del: wrap("del"),
  list_item: wrap("li"),
  space: () => null,
  def: () => null,
  br: () => h("br"),
  hr: () => h("hr"),
  escape: (token) => token.text,
  text: (token) => (token.tokens ? children(token) : decodeEntities(token.raw)),
  verbatim: (token) => h("span.plain", {}, token.raw),
  codespan: (token) => h("code", {}, token.text),
  code: (token) => h("pre", { tabindex: 0 }, h("code", {}, token.text)),
  checkbox: (token) => (token.checked ? "☑ " : "☐ "),
  // The page's own h1 is the session's name.
  heading: (token) => h(`h${Math.min(token.depth + 1, 6)}`, {}, children(token)),
  list: (token) => h(token.ordered ? "ol" : "ul", { start: token.ordered && token.start }, token.items.map(render)),
  link: (token) => (token.raw.startsWith("[") ? reference(token, children(token)) : link(token.href, token.text)) ?? token.raw,
  // Loading an image would tell its server what the URL holds, so it is only a link.
  image: (token) => reference(token, `[image: ${token.text || token.href}]`) ?? token.raw,
  html: (token) => (token.block ? h("p.plain", {}, token.raw.trimEnd()) : LINE_BREAK.test(token.raw) ? h("br") : token.raw),
  table: (token) =>
    h("div.table", { tabindex: 0 }, h("table", {},
      h("thead", {}, row("th", token.header)),
      h("tbody", {}, token.rows.map((cells) => row("td", cells))))),
};

const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(`${tag}.align-${cell.align ?? "left"}`, {}, children(cell))));

function render(token) {
  return (RENDERERS[token.type] ?? (({ raw }) => h("p.plain", {}, raw.trimEnd())))(token);
}

/** A link to the web, or the name of a file: that is on the agent's machine, so the page cannot open it. */
function reference({ href, text }, label) {
  const target = decodeEntities(href);
  const path = target.replace(/^file:\/\//i, "");
  if (SCHEME.test(path)) return link(target, label);
  const name = path.replace(/[:#].*/, "").split("/").findLast(Boolean) ?? "";
  return h("span", {}, h("span.file", { title: path }, label), !text.includes(name) && [" (", h("code", {}, path), ")"]);
}

export function link(href, label) {
  if (!/^https?:\/\//i.test(href) || !URL.canParse(href)) return null;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
