"""Runs a check or a set-up command."""

from pathlib import Path

from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.protocol import limits, link
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.support.processes import run_command
from kandev_trio.support.tasks import background

_PATIENCE_SECONDS = 0.25


async def run_shell(run: link.Run, reaper: Reaper, lease: Lease) -> list[link.Message]:
    """Return the last frame's messages, or none if the lease ends first. It leaves nothing."""
    async with background() as nursery:

        async def until_lease_ends() -> None:
            await lease.ended()
            nursery.cancel_scope.cancel()

        nursery.start_soon(until_lease_ends)
        try:
            ran = await _run(run, reaper)
        except (OSError, ValueError) as error:
            return [link.Gone(fault=Fault(stage=Stage.START, message=f"cannot run sh: {error}"))]
        if ran.exit_status:
            await lease.doubt()
        return [ran, link.Gone()]
    return []


async def _run(run: link.Run, reaper: Reaper) -> link.Ran:
    with reaper.owning() as spawn:
        finished = await run_command(
            ["/bin/sh", "-c", run.command],
            tag=run.tag,
            env={**run.env, "PWD": run.cwd},
            seconds=run.timeout,
            cwd=Path(run.cwd),
            patience=_PATIENCE_SECONDS,
            kept_bytes=limits.CHECK_OUTPUT_BYTES,
            merge_stderr=True,
            spawn=spawn,
        )
    status = finished.status
    if status is not None and status < 0:
        status = 128 - status  # As a shell reports a signal.
    return link.Ran(exit_status=status, output=finished.stdout.decode(errors="replace"))
