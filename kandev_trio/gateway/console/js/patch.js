// Reads git's patch into rows for `diffView`. No DOM here.

import { NO_NEWLINE } from "./diff.js";

const KINDS = { "+": "added", "-": "removed", " ": "same" };
// The file's heading says all this already.
const PLUMBING = /^(index |--- |\+\+\+ |(new|deleted) file mode 100644)/;

const HEADER = "diff --git ";
const ESCAPES = { a: "\x07", b: "\b", t: "\t", n: "\n", v: "\v", f: "\f", r: "\r" };

/** A header names its file twice, in C's quoting if the name is odd. The patch has no renames. */
function pathIn(header) {
  const name = header.slice(HEADER.length, (header.length + HEADER.length - 1) / 2);
  if (!name.startsWith('"')) return name.slice("a/".length);
  const bytes = name.slice('"a/'.length, -1).replace(/\\(?:([0-7]{3})|(.))/g, (_, octal, letter) =>
    (octal ? String.fromCharCode(parseInt(octal, 8)) : ESCAPES[letter] ?? letter));
  return new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)));
}

/** The rows of each file, by its path. A file that was too large for the patch has none. */
export function patchRows(patch) {
  const files = new Map();
  let [rows, part] = [null, "head"];
  for (const line of patch.split("\n")) {
    if (line.startsWith(HEADER)) {
      const path = pathIn(line);
      // A file that became a symlink has two sections under the same header.
      [rows, part] = [files.get(path) ?? [], "head"];
      files.set(path, rows);
    } else if (!rows || !line || part === "binary") {
      continue;
    } else if (line === "GIT binary patch") {
      part = "binary";
      rows.push({ kind: "gap", text: "A binary file" });
    } else if (line.startsWith("@@")) {
      part = "hunks";
      rows.push({ kind: "gap", text: line });
    } else if (part === "hunks") {
      rows.push(line[0] in KINDS ? { kind: KINDS[line[0]], text: line.slice(1) } : NO_NEWLINE);
    } else if (!PLUMBING.test(line)) {
      rows.push({ kind: "gap", text: line });
    }
  }
  return files;
}
