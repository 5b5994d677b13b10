"""Unified diffs. difflib lays them out, but its own search takes seconds for one large edit."""

import difflib
from collections.abc import Iterator

from rapidfuzz.distance import Levenshtein


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        # By number, or lines would be compared by their hashes.
        numbers = {line: number for number, line in enumerate({*old, *new})}
        edits = Levenshtein.editops([numbers[it] for it in old], [numbers[it] for it in new])
        self._blocks = [difflib.Match(*block) for block in edits.as_matching_blocks()]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def hunks(old: list[str], new: list[str]) -> Iterator[str]:
    """The lines of a unified diff, without the two that name the files."""
    for group in _Matcher(old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@"
        for tag, old_start, old_end, new_start, new_end in group:
            if tag == "equal":
                yield from (f" {line}" for line in old[old_start:old_end])
            else:
                yield from (f"-{line}" for line in old[old_start:old_end])
                yield from (f"+{line}" for line in new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{min(start + 1, end)},{end - start}"
