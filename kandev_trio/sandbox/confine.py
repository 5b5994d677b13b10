"""Starts commands inside a sandbox, or not at all.

    us ── bubblewrap ── its init, pid 1 inside ── the launcher, which becomes the command

The PID namespace makes lifetime a scope in the kernel: when the command ends, or we do, the init
goes, and with it everything inside, however that has hidden.

To its owner, bubblewrap stands for the command. It would die of a SIGTERM and take the command
with it, with no grace. So it is started with that signal ignored, which the launcher undoes. The
command stays in its process group, so the ordinary ways to stop a child work unchanged.
"""

import marshal
import os
import shutil
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import trio

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.protocol.errors import SandboxUnavailable
from kandev_trio.protocol.sandbox import Sandbox
from kandev_trio.sandbox import launcher
from kandev_trio.sandbox.policy import Access, Mount, Plan, check_paths, lacks_login, plan_for
from kandev_trio.sandbox.proxy import NewRules, OnBlocked, Proxy
from kandev_trio.sandbox.survey import PYTHON, HostFiles
from kandev_trio.support.files import replace_privately
from kandev_trio.support.processes import Spawn, open_process, run_command
from kandev_trio.support.tasks import background

_START_SECONDS = 30
_EXIT_SECONDS = 1
_USER_IN_PLACE_OF_ROOT = 1000  # Some agents refuse to work as root.
_IGNORING_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")
_APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


@asynccontextmanager
async def open_sandbox(
    box: Sandbox,
    spawn: Spawn = open_process,
    on_blocked: OnBlocked = lambda blocked: None,
    new_rules: NewRules = lambda: None,
) -> AsyncIterator["OpenSandbox"]:
    """Be able to start commands inside, for the block. Raises SandboxUnavailable.

    The proxy ends with the block, so end the commands within it.
    """
    try:
        with trio.fail_after(_START_SECONDS):  # A mount can hang.
            program, plan = await trio.to_thread.run_sync(_prepare, box, abandon_on_cancel=True)
            plan.env = await _git_identity(box, spawn) | plan.env
    except (OSError, trio.TooSlowError) as error:
        reason = str(error) or f"this machine's files have not answered in {_START_SECONDS} s"
        raise SandboxUnavailable(f"the sandbox cannot be prepared: {reason}") from None
    async with background() as serving:
        proxy = Proxy(box, plan.provider, on_blocked, new_rules)
        yield OpenSandbox(program, plan, proxy, spawn, serving)


class OpenSandbox:
    """Starts commands under one plan. Each command gets namespaces and a `/tmp` of its own."""

    def __init__(
        self, program: str, plan: Plan, proxy: Proxy, spawn: Spawn, serving: trio.Nursery
    ) -> None:
        self._plan = plan
        self._proxy = proxy
        self._words = [*_IGNORING_SIGTERM, program, *_options(plan.mounts)]
        self._umask = -1 if plan.umask is None else plan.umask
        self._spawn = spawn
        self._serving = serving

    async def spawn(
        self,
        words: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: Path | str | None = None,
        has_terminal: bool = False,
        **options: Any,
    ) -> trio.Process:
        """A `Spawn`. `env` is added to the sandbox's as it is, so it must not be the person's.

        Raises SandboxUnavailable, or an OSError if the program or `cwd` is not there inside.
        """
        plan = self._plan
        order: dict[str, Any] = {"ports": plan.ports, "folder": plan.folder}
        order |= {"env": {**plan.env, **env}, "cwd": str(cwd or "/"), "has_terminal": has_terminal}
        order |= {"folders": plan.folders, "links": plan.links, "servers": plan.servers}
        ours, theirs = socket.socketpair()
        with trio.socket.from_stdlib_socket(ours) as channel:
            with theirs:
                launch = [PYTHON, "-IS", launcher.__file__, str(theirs.fileno())]
                process = await self._spawn(
                    [*self._words, "--", *launch, *words],
                    # bubblewrap runs outside, and its init shows this environment to all inside.
                    env={TAG_VARIABLE: env.get(TAG_VARIABLE, "")},
                    cwd="/",
                    pass_fds=[theirs.fileno()],
                    from_this_thread=True,
                    # With our terminal, it could type commands for the person's shell.
                    **options | {"start_new_session": True, "umask": self._umask},
                )
            try:
                with trio.move_on_after(_START_SECONDS):
                    if await self._launch(process, channel, marshal.dumps(order)):
                        return process
                raise SandboxUnavailable(_why_it_failed(await _last_words(process)))
            except BaseException:
                await _discard(process)
                raise

    async def _launch(
        self, process: trio.Process, channel: trio.socket.SocketType, order: bytes
    ) -> bool:
        """Give the launcher its order, and serve its sockets. False if it never ran."""
        ports = [*self._plan.ports, None]
        try:
            await trio.SocketStream(channel).send_all(order)
            channel.shutdown(socket.SHUT_WR)
            room = socket.CMSG_SPACE(4 * len(ports))
            _, attached, _, _ = await channel.recvmsg(1, room)
        except (trio.BrokenResourceError, OSError):
            return False
        numbers = [number for *_, data in attached for number in memoryview(data).cast("i")]
        for number in numbers:
            os.set_inheritable(number, False)
        listeners = [trio.SocketListener(trio.socket.socket(fileno=each)) for each in numbers]
        self._serving.start_soon(self._serve, process, list(zip(listeners, ports, strict=False)))
        if len(listeners) != len(ports):
            return False
        if failure := await channel.recv(16):
            raise OSError(int(failure), os.strerror(int(failure)))
        return True

    async def _serve(
        self, process: trio.Process, listeners: Iterable[tuple[trio.SocketListener, int | None]]
    ) -> None:
        async with background() as nursery:
            for listener, port in listeners:
                nursery.start_soon(self._proxy.serve, listener, port)
            await process.wait()


def _options(mounts: Sequence[Mount]) -> Iterator[str]:
    yield from ("--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL")
    yield from ("--uid", str(_id_inside(os.getuid())), "--gid", str(_id_inside(os.getgid())))
    yield from ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp")
    if os.getuid() == 0:  # The kernel lets root's id change its settings, with no privilege.
        yield from ("--ro-bind", "/proc/sys", "/proc/sys")
    for access, path, source in mounts:
        match access:
            case Access.HIDE:
                yield from ("--tmpfs", path)
            case Access.READ:
                yield from ("--ro-bind", source, path)
            case Access.WRITE:
                yield from ("--dev-bind" if Path(path).is_relative_to("/dev") else "--bind", source)
                yield path
            case Access.LINK:
                yield from ("--symlink", source, path)
    # Last, since mount points are made in them. A write there should fail, not vanish.
    for path in ("/", *(mount.path for mount in mounts if mount.access is Access.HIDE)):
        yield from ("--remount-ro", path)


def _id_inside(outside: int) -> int:
    return outside or _USER_IN_PLACE_OF_ROOT


def can_log_in(box: Sandbox) -> bool:
    """Whether the agent may have a key or a login inside. It blocks. Raises SandboxUnavailable."""
    _find_bubblewrap()
    files = HostFiles(box)
    check_paths(box, files)
    return not lacks_login(box, files)


def _prepare(box: Sandbox) -> tuple[str, Plan]:
    """Find bubblewrap, and make the plan and the session's folders. This blocks."""
    program = _find_bubblewrap()
    files = HostFiles(box)
    plan = plan_for(box, files)
    for folder in plan.own_folders:
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
    # Many programs ask who they are, and the host may know that only through a socket.
    ids = f"{_id_inside(os.getuid())}:{_id_inside(os.getgid())}"
    accounts = f"{files.user}:x:{ids}::{box.home}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    passwd = Path(box.passwd)
    if not (passwd.exists() and passwd.read_bytes() == os.fsencode(accounts)):
        replace_privately(passwd, [os.fsencode(accounts)])
    return program, plan


async def _git_identity(box: Sandbox, spawn: Spawn) -> dict[str, str]:
    """Give the person's name and email as variables. Their git config may hold tokens."""
    tag, folder = f"identity/{os.urandom(8).hex()}", box.checkout[0] if box.checkout else "/"
    asking = ["git", "-C", folder, "config", "-z", "--get-regexp", r"^user\.(name|email)$"]
    identity: dict[str, str] = {}
    with suppress(OSError):
        found = await run_command(
            asking,
            tag=tag,
            env=box.env,
            cwd=Path("/"),  # `PATH` may have a relative entry.
            seconds=_START_SECONDS,
            spawn=spawn,
            was_alone=lambda: True,
        )
        for entry in filter(None, os.fsdecode(found.stdout).split("\0")):
            key, _, text = entry.removeprefix("user.").partition("\n")
            identity |= {f"GIT_{who}_{key.upper()}": text for who in ("AUTHOR", "COMMITTER")}
    return identity


async def _discard(process: trio.Process) -> None:
    if process.poll() is None:  # Not reaped, so the pid is still ours.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if isinstance(pipe, trio.lowlevel.FdStream):
            pipe.close()
    with trio.move_on_after(_EXIT_SECONDS, shield=True):
        await process.wait()


# Failing closed, with the fix.


def _find_bubblewrap() -> str:
    """It runs outside, so it is looked for on our own `PATH`, and never in a relative folder."""
    if sys.platform != "linux":
        raise SandboxUnavailable(
            "the sandbox needs Linux, since macOS has no bubblewrap; "
            "run kandev-trio in a Linux virtual machine, such as Lima's"
        )
    folders = (each for each in os.get_exec_path() if each.startswith("/"))
    if program := shutil.which("bwrap", path=":".join(folders)):
        return program
    raise SandboxUnavailable(
        "the sandbox needs bubblewrap, and there is no bwrap on the daemon's PATH; install the "
        "system's package, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap`"
    )


async def _last_words(process: trio.Process) -> str:
    said = b""
    with trio.move_on_after(_EXIT_SECONDS):
        await process.wait()
        if pipe := process.stderr or process.stdout:
            said = bytes(await pipe.receive_some())
    return said.decode(errors="replace").strip()[-500:] or "it has not started"


def _why_it_failed(said: str) -> str:
    is_restricted = False
    with suppress(OSError):
        is_restricted = _APPARMOR_SWITCH.read_text().strip() == "1"
    marks = ("/.dockerenv", "/run/.containerenv")
    return advice_for(said, is_restricted, is_container=any(map(os.path.exists, marks)))


def advice_for(said: str, is_restricted: bool, *, is_container: bool) -> str:
    """Say why bubblewrap could not start, and how to fix that on this system."""
    apparmor = (
        "On Ubuntu, AppArmor must allow it: as root, write `profile bwrap /usr/bin/bwrap "
        "flags=(unconfined) { userns, }` to /etc/apparmor.d/bwrap, and run "
        "`apparmor_parser -r /etc/apparmor.d/bwrap`."
    )
    container = (
        "A container must allow user namespaces: start it with `--security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
    )
    anywhere = "It needs bubblewrap 0.6 or later, and `sysctl user.max_user_namespaces` above 0."
    fixes = [fix for fix, fits in ((container, is_container), (apparmor, is_restricted)) if fits]
    fixes = fixes or [anywhere, apparmor, container]
    return " ".join([f"bubblewrap cannot make a sandbox here ({said}).", *fixes])
