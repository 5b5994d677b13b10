"""Frozen, slotted attrs classes that are finished at their first use.

attrs compiles the methods of each class, which takes most of a millisecond. We define nearly two
hundred, and a command uses a dozen. So `frozen` makes only the class and its slots. When one of
the methods is first looked up, attrs decorates a model, which is a bare class with the same fields,
and all that it gives the model is copied over. From then on this module is out of the way.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, TypeVar, cast, get_origin

import attrs

T = TypeVar("T")

_MADE_BY_ATTRS = {
    name
    for name in vars(attrs.frozen(type("Empty", (), {})))
    if not name.startswith("__annot")  # Python 3.14 adds these as attrs reads the annotations.
} - vars(type("Bare", (), {"__slots__": ("__weakref__",)})).keys()

_models: dict[type, Callable[[], type]] = {}


def frozen(draft: type[T], **options: Any) -> type[T]:
    """As `attrs.frozen(draft, **options)`, except that its methods cannot use a bare `super()`."""
    body = {**vars(draft), "__qualname__": draft.__qualname__}
    hints = {
        name: hint
        for name, hint in inspect.get_annotations(draft).items()
        if cast(object, get_origin(hint)) is not ClassVar
    }
    defaults = {name: body.pop(name) for name in hints if name in body}
    for name in ("__dict__", "__weakref__"):
        body.pop(name, None)
    inherited = {name for base in draft.__mro__ for name in vars(base).get("__slots__", ())}
    body["__slots__"] = tuple(name for name in (*hints, "__weakref__") if name not in inherited)
    missing = _MADE_BY_ATTRS - body.keys()
    cls = type(draft.__name__, draft.__bases__, body | {name: _StandIn() for name in missing})

    @cache
    def finish() -> type:
        bases = tuple(_models[base]() for base in cls.__bases__ if base in _models)
        shared = ("__module__", "__qualname__", "__attrs_post_init__")
        model = {name: getattr(cls, name) for name in shared if hasattr(cls, name)}
        model |= {"__annotations__": hints, **defaults}
        made = attrs.frozen(type(cls.__name__, bases, model), **options)
        for name in missing:
            setattr(cls, name, vars(made)[name])
        return made

    _models[cls] = finish
    return cast(type[T], cls)


class _StandIn:
    """Holds the place of one thing that attrs makes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, owner: type) -> Any:
        _models[self._owner]()
        made = vars(self._owner)[self._name]
        return made.__get__(instance, owner) if inspect.isfunction(made) else made
