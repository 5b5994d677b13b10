"""Adds to a permission request what takes time to find out, or only this machine knows.

All of it happens on worker threads, so that no other agent waits. The backend then only compares.
"""

from collections.abc import Mapping

import trio

from kandev_trio.permissions.commands import read_script
from kandev_trio.protocol import link
from kandev_trio.protocol.payloads import ShellPayload
from kandev_trio.protocol.rules import AGENTS_SETTINGS, PATH_KINDS
from kandev_trio.protocol.values import evolve
from kandev_trio.workspace.paths import resolve_each, resolve_paths


async def complete(asked: link.Asked, start: link.Start) -> link.Asked:
    """Read the request's command, and resolve its paths and those that rules name."""
    payload, cwd = asked.request.payload, start.cwd
    within = start.sandbox.folder if start.sandbox else None
    if isinstance(payload, ShellPayload):
        script = await _read(payload.command, asked.works_in or (cwd,), cwd, within)
        asked = evolve(asked, script=script)
    if not (asked.reads_only or asked.request.paths):
        return asked
    landmarks = await _find_landmarks(start, within) if payload.kind in PATH_KINDS else {}
    if landmarks is None:
        return evolve(asked, reads_only=None, works_in=None)
    return evolve(
        asked,
        reads_only=asked.reads_only and await resolve_paths(asked.reads_only, cwd, within),
        real_paths=await resolve_paths(asked.request.paths, cwd, within),
        works_in=asked.works_in and await resolve_paths(asked.works_in, cwd, within),
        user_home=landmarks.get("~"),
        landmarks=landmarks,
    )


async def _read(
    command: str, starts_in: tuple[str, ...], cwd: str, within: str | None
) -> link.Script:
    script = await trio.to_thread.run_sync(read_script, command, starts_in, abandon_on_cancel=True)
    if not (named := {folder for each in script.sure for folder in each.leads_to or ()}):
        return script
    real = await resolve_each(named, cwd, within) or {}
    return evolve(script, sure=tuple(_resolved(each, real) for each in script.sure))


def _resolved(invocation: link.Invocation, real: Mapping[str, str]) -> link.Invocation:
    if not (named := invocation.leads_to):
        return invocation
    is_known = all(folder in real for folder in named)
    return evolve(invocation, leads_to=tuple(map(real.__getitem__, named)) if is_known else None)


async def _find_landmarks(start: link.Start, within: str | None) -> dict[str, str] | None:
    home = start.env.get("HOME")
    paths = {
        name: home + name[1:] if home and name.partition("/")[0] == "~" else name
        for name in ("~", *AGENTS_SETTINGS, *start.landmarks)
    }
    real = await resolve_each(paths.values(), start.cwd, within)
    if real is None:
        return None
    return {name: real[path] for name, path in paths.items() if path in real}
