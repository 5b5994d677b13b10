"""The four providers' streaming formats, as far as the agents need them."""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

Json = dict[str, Any]
ERROR_NAMES = {  # status: (Anthropic type, OpenAI code, Gemini status)
    400: ("invalid_request_error", "invalid_request", "INVALID_ARGUMENT"),
    401: ("authentication_error", "invalid_api_key", "UNAUTHENTICATED"),
    404: ("not_found_error", "not_found", "NOT_FOUND"),
    429: ("rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"),
    529: ("overloaded_error", "server_error", "UNAVAILABLE"),
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json | str
    """Text for Codex's free-form `apply_patch`."""
    namespace: str | None = None


class Refusal(NamedTuple):
    status: int
    body: Json
    headers: Iterable[tuple[str, str]] = ()


class Tokens(NamedTuple):
    """What one request is billed for."""

    input: int = 10
    output: int = 5
    cache_read: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read

    @property
    def total(self) -> int:
        return self.prompt + self.output


Reply = ToolCall | Iterable[str]


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(as_text(part.get("text", "")) for part in value)
    return value if isinstance(value, str) else json.dumps(value)


def history(body: Json) -> Iterator[tuple[str, str]]:
    """Yield ("user" | "tool", text) in order, for any of the four dialects."""
    for item in body.get("messages") or body.get("input") or body.get("contents") or []:
        if item.get("type", "").endswith("_output") or item.get("role") == "tool":
            yield "tool", as_text(item.get("output", item.get("content")))
        elif item.get("role") == "user":
            content = item.get("content") or item.get("parts") or []
            parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
            for part in parts:
                if part.get("type") == "tool_result":
                    yield "tool", as_text(part.get("content", ""))
                elif "functionResponse" in part:
                    yield "tool", as_text(part["functionResponse"].get("response"))
                elif "text" in part:
                    yield "user", part["text"]


def anthropic(reply: Reply, model: str, tokens: Tokens) -> Iterator[Json]:
    usage = {"input_tokens": tokens.input, "output_tokens": tokens.output}
    if tokens.cache_read:  # With a cache in use, nearly all new input is written to it.
        usage |= {"input_tokens": 4, "cache_creation_input_tokens": tokens.input - 4}
        usage |= {"cache_read_input_tokens": tokens.cache_read}
    message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    deltas: Iterable[Json]
    if isinstance(reply, ToolCall):
        block: Json = {"type": "tool_use", "id": new_id("toolu"), "name": reply.name, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}]
    else:
        block = {"type": "text", "text": ""}
        deltas = ({"type": "text_delta", "text": piece} for piece in reply)
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop = "tool_use" if isinstance(reply, ToolCall) else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


def responses(reply: Reply, model: str, tokens: Tokens) -> Iterator[Json]:
    response = {"id": new_id("resp"), "model": model}
    yield {"type": "response.created", "response": response}
    if isinstance(reply, ToolCall):
        item: Json = {"type": "function_call", "id": new_id("fc"), "call_id": new_id("call")}
        if isinstance(reply.arguments, str):
            item |= {"type": "custom_tool_call", "name": reply.name, "input": reply.arguments}
        else:
            item |= {"name": reply.name, "arguments": json.dumps(reply.arguments)}
            item |= {"namespace": reply.namespace} if reply.namespace else {}
    else:
        item = {"type": "message", "id": new_id("msg"), "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        text, where = "", {"item_id": item["id"], "output_index": 0, "content_index": 0}
        for piece in reply:
            text += piece
            yield {"type": "response.output_text.delta", "delta": piece, **where}
        item = {**item, "content": [{"type": "output_text", "text": text}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    usage: Json = {"input_tokens": tokens.prompt, "output_tokens": tokens.output}
    usage["total_tokens"] = tokens.total
    usage["input_tokens_details"] = {"cached_tokens": tokens.cache_read}
    yield {"type": "response.completed", "response": {**response, "usage": usage}}


def chat(reply: Reply, model: str, tokens: Tokens) -> Iterator[Json]:
    head = {"id": new_id("chatcmpl"), "object": "chat.completion.chunk", "model": model}

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if isinstance(reply, ToolCall):
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        call = {"index": 0, "id": new_id("call"), "type": "function", "function": function}
        yield chunk({"role": "assistant", "tool_calls": [call]})
    else:
        for piece in reply:
            yield chunk({"role": "assistant", "content": piece})
    usage: Json = {"prompt_tokens": tokens.prompt, "completion_tokens": tokens.output}
    usage["total_tokens"] = tokens.total
    usage["prompt_tokens_details"] = {"cached_tokens": tokens.cache_read}
    yield {**chunk({}, "tool_calls" if isinstance(reply, ToolCall) else "stop"), "usage": usage}


def gemini(reply: Reply, model: str, tokens: Tokens) -> Iterator[Json]:
    def chunk(part: Json, **extra: str) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, **extra}]}

    last: Json = {"text": ""}
    if isinstance(reply, ToolCall):
        last = {"functionCall": {"name": reply.name, "args": reply.arguments}}
    else:
        for piece in reply:
            yield chunk({"text": piece})
    usage = {"promptTokenCount": tokens.prompt, "candidatesTokenCount": tokens.output}
    usage |= {"totalTokenCount": tokens.total, "cachedContentTokenCount": tokens.cache_read}
    yield {**chunk(last, finishReason="STOP"), "usageMetadata": usage}


DIALECTS: dict[str, Callable[[Reply, str, Tokens], Iterator[Json]]] = {
    "/messages": anthropic,
    "/responses": responses,
    "/chat/completions": chat,
    ":streamGenerateContent": gemini,
}


def error_body(path: str, status: int, own_code: str = "", text: str = "") -> Json:
    kind, code, name = ERROR_NAMES.get(status, ("api_error", "server_error", "INTERNAL"))
    kind, code, message = own_code or kind, own_code or code, text or f"stub error {status}"
    if path.endswith("/messages"):
        return {"type": "error", "error": {"type": kind, "message": message}}
    if "/models/" in path:
        return {"error": {"code": status, "message": message, "status": name}}
    return {"error": {"message": message, "type": kind, "code": code}}


def used_up(path: str, until: int) -> Refusal:
    """How each provider says that a plan is used up."""
    left = until - int(time.time())
    if path.endswith("/messages"):
        claim = "five_hour" if left <= 5 * 3600 else "seven_day"
        facts = {"status": "rejected", "reset": str(until), "representative-claim": claim}
        headers = [(f"anthropic-ratelimit-unified-{name}", text) for name, text in facts.items()]
        return Refusal(429, error_body(path, 429), headers)
    if "/models/" in path:
        wait = f"{left // 3600}h{left // 60 % 60}m{left % 60}s"
        text = (
            f"You have exhausted your capacity on this model. Your quota will reset after {wait}."
        )
        return Refusal(429, error_body(path, 429, text=text))
    body = error_body(path, 429, "usage_limit_reached", "The usage limit has been reached")
    return Refusal(429, {"error": body["error"] | {"resets_at": until}})


def plan_headers(weekly: float, resets_at: int) -> list[tuple[str, str]]:
    """How Anthropic tells a subscriber which share of the week is used."""
    facts = {"status": "allowed", "reset": resets_at, "representative-claim": "five_hour"}
    for window, used in (("5h", 0.12), ("7d", weekly)):
        facts |= {f"{window}-utilization": used, f"{window}-reset": resets_at}
        facts |= {f"{window}-status": "allowed"}
    return [(f"anthropic-ratelimit-unified-{name}", str(fact)) for name, fact in facts.items()]
