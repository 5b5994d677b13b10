"""Reads fields of a peer's JSON, which may have any shape at any place. Nothing here raises."""

from kandev_trio.protocol.values import Json


def at(item: Json, *path: str) -> Json:
    """The item under this path of keys, or None if the JSON has another shape."""
    for key in path:
        if type(item) is not dict:
            return None
        item = item.get(key)
    return item


def text_at(item: Json, *path: str) -> str | None:
    """The string at `path`, or None."""
    for key in path:  # `at`, written out: this runs several times for every update.
        if type(item) is not dict:
            return None
        item = item.get(key)
    return item if type(item) is str else None


def count_at(item: Json, *path: str) -> int | None:
    """The integer at `path`, or None. One too large to be summed and stored counts as missing."""
    found = at(item, *path)
    return found if type(found) is int and abs(found) < 2**48 else None


def objects_at(item: Json, *path: str) -> list[dict[str, Json]]:
    """The objects in the list at `path`. Anything else is left out."""
    found = at(item, *path)
    return [each for each in found if type(each) is dict] if type(found) is list else []


def texts_of(objects: list[dict[str, Json]], key: str) -> tuple[str, ...]:
    """The non-empty string that each object has under `key`, where it has one."""
    return tuple(text for each in objects if (text := text_at(each, key)))


def first_text(item: Json, *keys: str) -> str | None:
    """The first non-empty string under one of these keys, or None."""
    if type(item) is dict:
        for key in keys:
            if type(text := item.get(key)) is str and text:
                return text
    return None
