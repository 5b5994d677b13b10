"""Judges a round's folder against the five promises. It imports nothing of the product."""

from tests.chaos.checker import chains, clean, finished, kept, meant, merged, resumable, true, whole
from tests.chaos.checker.evidence import Evidence

RULES = {
    "true": true,
    "whole": whole,
    "clean": clean,
    "resumable": resumable,
    "meant": meant,
    "kept": kept,
    "chains": chains,
    "finished": finished,
    "merged": merged,
}


def violations(evidence: Evidence):
    """Each is a promise and a sentence."""
    if stuck := evidence.noted("stuck"):  # The round was cut short, so the rest proves nothing.
        return [(note["promise"], note["why"]) for note in stuck]
    return [(name, text) for name, rules in RULES.items() for text in rules.check(evidence)]
