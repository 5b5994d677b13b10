// Reads git's patch into rows for `diffView`. No DOM here.

const KINDS = { "+": "added", "-": "removed", " ": "same" };
// The file's heading says all this already.
const PLUMBING = /^(index |--- |\+\+\+ |similarity index |(new|deleted) file mode 100644)/;

/** The rows of each file, in the patch's order. */
export function patchRows(patch) {
  const files = [];
  let [header, part] = [null, "head"];
  for (const line of patch.split("\n")) {
    const rows = files.at(-1);
    if (line.startsWith("diff --git ")) {
      // A file that became a symlink has two sections under the same header.
      if (line !== header) files.push([]);
      [header, part] = [line, "head"];
    } else if (!rows || !line || part === "binary") {
      continue;
    } else if (line === "GIT binary patch") {
      part = "binary";
      rows.push({ kind: "gap", text: "A binary file" });
    } else if (line.startsWith("@@")) {
      part = "hunks";
      rows.push({ kind: "gap", text: line });
    } else if (part === "hunks") {
      rows.push(line[0] in KINDS ? { kind: KINDS[line[0]], text: line.slice(1) } : { kind: "gap", text: "No newline at the end" });
    } else if (!PLUMBING.test(line)) {
      rows.push({ kind: "gap", text: line });
    }
  }
  return files;
}
