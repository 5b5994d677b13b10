"""Runs a check or a set-up command, which lives no longer than its connection."""

from pathlib import Path

from trio_websocket import WebSocketConnection

from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.model import limits, link
from kandev_trio.model.link import Fault, Phase
from kandev_trio.support.commands import run_command
from kandev_trio.support.tasks import background

_PATIENCE_SECONDS = 0.25


async def serve_command(socket: WebSocketConnection, run: link.Run, reaper: Reaper) -> None:
    """Report how it went. Raises ConnectionClosed, once it is swept, when the backend hangs up."""
    async with background() as nursery:
        nursery.start_soon(_run_and_report, socket, run, reaper)
        while True:
            await socket.get_message()


async def _run_and_report(socket: WebSocketConnection, run: link.Run, reaper: Reaper) -> None:
    report: list[link.Message]
    try:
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
    except (OSError, ValueError) as error:
        report = [link.Gone(fault=Fault(phase=Phase.START, message=f"cannot run sh: {error}"))]
    else:
        status = finished.status
        if status is not None and status < 0:
            status = 128 - status  # As a shell reports a signal.
        ran = link.Ran(exit_status=status, output=finished.stdout.decode(errors="replace"))
        report = [ran, link.Gone()]
    await socket.send_message(b"\n".join(map(link.to_line, report)))
