"""Reads what an agent says that it has used: tokens, cost, context and its plan."""

from kandev_trio.acp.untrusted import at, count_at, objects_at, text_at
from kandev_trio.agents.tokens import Tally, new_tokens
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import PlanWindow, timestamp
from kandev_trio.protocol.link import Metered
from kandev_trio.protocol.values import Json

_MOST_WINDOWS = 16
_NAME_CHARACTERS = 64
_LATEST_RESET = 2**35  # About the year 3000.


def in_update(update: Json) -> Metered:
    """Read a `usage_update`."""
    return Metered(
        cost=_amount(at(update, "cost", "amount")),
        currency=text_at(update, "cost", "currency"),
        context_used=count_at(update, "used"),
        context_size=count_at(update, "size"),
        plan=_plan(at(update, "_meta", "_claude/rateLimit")),
    )


def in_answer(result: Json, agent: Agent) -> Metered | None:
    """Read a turn's tokens. Claude's subagents are only in its rows for each model."""
    rows = [at(row, "token_count") for row in objects_at(result, "_meta", "quota", "model_usage")]
    figures = (new_tokens(_tally(each), agent) for each in ([at(result, "usage")], rows))
    read, written = max(figures, key=lambda pair: (sum(filter(None, pair)), pair != (None, None)))
    if read is None and written is None:
        return None
    return Metered(input_tokens=read, output_tokens=written)


def _tally(rows: list[Json]) -> Tally:
    def total(*keys: str) -> int | None:
        counts = [count_at(row, key) for row in rows for key in keys]
        given = [count for count in counts if count is not None and count >= 0]
        return min(sum(given), 2**48) if given else None

    return Tally(
        input=total("inputTokens"),
        output=total("outputTokens"),
        cache_read=total("cachedReadTokens", "cachedInputTokens") or 0,
        cache_write=total("cachedWriteTokens", "cacheWriteInputTokens") or 0,
        thought=total("thoughtTokens", "reasoningOutputTokens") or 0,
        total=total("totalTokens"),
    )


def _plan(limit: Json) -> dict[str, PlanWindow]:
    """Claude's SDK publishes only the window that is nearest its limit, but sends them all."""
    windows = {text_at(limit, "rateLimitType"): limit}
    if type(every := at(limit, "unifiedWindows")) is dict:
        windows |= every
    plan = {}
    for name, window in list(windows.items())[:_MOST_WINDOWS]:
        share, reset = _amount(at(window, "utilization")), _amount(at(window, "resetsAt"))
        if name and share is not None:
            resets_at = timestamp(reset) if reset and reset < _LATEST_RESET else None
            used = round(100 * share, 4)
            plan[name[:_NAME_CHARACTERS]] = PlanWindow(used=used, resets_at=resets_at)
    return plan


def _amount(given: Json) -> float | None:
    return given if type(given) in (int, float) and 0 <= given < 1e15 else None
