"""A host program's functions as MCP tools: their schemas, and one call of each."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import orjson

from kandev_trio.api import schemas
from kandev_trio.api.callbacks import begin
from kandev_trio.protocol import outputs
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import Json

log = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")
_ARGUMENTS = re.compile(r"^(?:Args|Arguments):\n((?:[ \t].*\n?|\n)*)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*\))?:(.*(?:\n\1[ \t].*)*)", re.MULTILINE)


class Tool:
    """Raises InvalidRequest for a function that an agent could not call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", "")
        if not (callable(function) and _NAME.fullmatch(self.name)):
            raise InvalidRequest(f"tools: {function!r} must be a function with a plain name")
        self._function = function
        self._types = schemas.hints_of(function, what := f"the tool {self.name}")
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
        return {"name": self.name, "description": self._description, "inputSchema": self._schema}

    async def call(self, arguments: Json) -> Json:
        """An MCP result. Whatever goes wrong is the agent's to hear of, and goes no further."""
        try:
            if mistakes := await begin(partial(outputs.mistakes_in, arguments, self._schema)):
                return _result(f"Wrong arguments: {'; '.join(mistakes)}", failed=True)
            given = {key: schemas.structure(it, self._types[key]) for key, it in arguments.items()}
            answer = await begin(partial(self._function, **given))
            return _result(_as_text(await answer if inspect.isawaitable(answer) else answer))
        except (Exception, SystemExit) as error:
            log.warning("the tool %s has failed", self.name, exc_info=True)
            return _result(f"{type(error).__name__}: {error}", failed=True)


def tools_of(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    """By name. Raises InvalidRequest."""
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
