// A message has no length limit, so it is shown in pieces, each of which is cheap to parse and draw.

const MOST_CHARACTERS = 8000;
const FENCE = /^ {0,3}(`{3,20}|~{3,20})(.*)/;
const LIST_ITEM = /^([-*+]|\d+[.)]) /;

/**
 * If the piece is too long, shorten it and return the rest: `{text, opener}`, where `opener` is
 * the line that opened the code block in which the rest begins.
 */
export function splitPiece(piece) {
  if (piece.text.length <= MOST_CHARACTERS) return null;
  const head = piece.text.slice(0, MOST_CHARACTERS);
  let fence = piece.opener.trim();
  let [paragraphEnd, itemEnd, lineEnd] = [0, 0, 0];
  for (const line of head.split("\n").slice(0, -1)) {
    if (!fence && LIST_ITEM.test(line)) itemEnd = lineEnd;
    lineEnd += line.length + 1;
    const [, marks, info] = line.match(FENCE) ?? [];
    if (marks && !fence && !info.includes("`")) fence = marks;
    else if (marks && fence && marks.startsWith(fence) && !info.trim()) fence = "";
    if (!fence && !line.trim()) paragraphEnd = lineEnd;
  }
  const wholeCharacters = head.length - (/[\ud800-\udbff]$/.test(head) ? 1 : 0);
  const cut = [paragraphEnd, itemEnd, lineEnd, head.lastIndexOf(" ") + 1].find((at) => at > MOST_CHARACTERS / 8) ?? wholeCharacters;
  const rest = { text: piece.text.slice(cut), opener: fence && cut >= lineEnd ? `${fence}\n` : "" };
  piece.text = head.slice(0, cut);
  return rest;
}
