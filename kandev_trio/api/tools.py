"""A host program's functions as MCP tools: their schemas, and one call of each."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import orjson

from kandev_trio.api import schemas
from kandev_trio.api.callbacks import call_without_blocking, in_worker_thread, only_exceptions
from kandev_trio.protocol import outputs
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import Json

log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")
_ARGUMENTS = re.compile(r"^(?:Args|Arguments):\n((?:[ \t].*\n?|\n)*)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*\))?:(.*(?:\n\1[ \t].*)*)", re.MULTILINE)


class Tool:
    """One function as an MCP tool. Raises InvalidRequest if an agent could not call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", "")
        if not (callable(function) and _NAME.fullmatch(self.name)):
            raise InvalidRequest(f"tools: {function!r} must be a function with a plain name")
        self._function = function
        what = f"the tool {self.name}"
        self._types = schemas.hints_of(function, what)
        fields = {}
        for name, each in inspect.signature(function).parameters.items():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise InvalidRequest(f"{what}: {name} cannot be passed by name")
            if name not in self._types:
                raise InvalidRequest(f"{what}: {name} needs a type annotation")
            fields[name] = (self._types[name], each.default is each.empty)
        self._schema = schemas.schema_of_fields(fields, what)
        self._description = inspect.getdoc(function) or ""
        for section in _ARGUMENTS.findall(self._description):
            for _, name, said in _ARGUMENT.findall(section):
                self._schema["properties"].get(name, {})["description"] = " ".join(said.split())

    def listed(self) -> Json:
        """The tool's entry in the answer to `tools/list`."""
        return {"name": self.name, "description": self._description, "inputSchema": self._schema}

    async def call(self, arguments: Json) -> Json:
        """Answer a `tools/call`. Whatever goes wrong is told to the agent, and goes no further."""
        try:
            check = partial(outputs.mistakes_in, arguments, self._schema)
            if mistakes := await in_worker_thread(check):
                return _result(f"Wrong arguments: {'; '.join(mistakes)}", failed=True)
            given = await in_worker_thread(partial(self._typed, arguments))
            with only_exceptions():
                answer = await call_without_blocking(partial(self._function, **given))
                return _result(_as_text(await answer if inspect.isawaitable(answer) else answer))
        except Exception as error:
            log.warning("the tool %s has failed", self.name, exc_info=True)
            return _result(f"{type(error).__name__}: {error}", failed=True)

    def _typed(self, arguments: Json) -> dict[str, Any]:
        """Build the annotated types. That runs their validators, which may be slow."""
        return {name: schemas.structure(it, self._types[name]) for name, it in arguments.items()}


def tools_of(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    """Make a tool of each function, keyed by its name. Raises InvalidRequest."""
    if not isinstance(functions, Iterable):
        raise InvalidRequest("tools must be a list of functions")
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"tools: two are named {tool.name}")
    return tools


def _as_text(answer: object) -> str:
    if isinstance(answer, str):
        return answer
    return orjson.dumps(schemas.unstructure(answer), option=orjson.OPT_NON_STR_KEYS).decode()


def _result(text: str, *, failed: bool = False) -> Json:
    text = text.encode(errors="replace").decode()
    return {"content": [{"type": "text", "text": text}], "isError": failed}
