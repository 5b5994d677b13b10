"""Each measure is one round for one contender, freshly started, and returns named figures."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from statistics import median

from tests.bench.contender import resident_mib, wait_for
from tests.bench.ours import COMMAND, ENDED, Ours
from tests.bench.wire import PATIENCE_SECONDS, Recording, WebSocket

CHUNKS = 20_000
TOOL_CALLS = 5_000
PACED_CHUNKS = 500
SESSIONS = 50
STALL_CHUNKS = 200_000
STALL_SECONDS = 4
PROBES = 10
LISTED_SESSIONS = (500, 5_000)


def _warm_session(contender):
    session = contender.session()
    _answered(contender.turn(session, "chunks 1").data)
    return session


def _answered(data):
    if b"@c00000000" not in data:
        raise RuntimeError(f"a turn did not deliver its chunk: {data[-500:]!r}")


def _timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _faults(name, contender, recording, sent, kind):
    """The events that were lost, and those that came twice. For us, the journal counts too."""
    copies = [recording]
    if isinstance(contender, Ours):
        stored = b"".join(contender.stored(kind, last_turn_only=True))
        copies.append(Recording(pieces=[(0, stored)]))
    return {
        f"{name} lost": sent - min(each.delivered for each in copies),
        f"{name} doubled": max(each.doubled(contender.repeats) for each in copies),
    }


def chunks(contender):
    contender.start()
    recording = contender.turn(_warm_session(contender), f"chunks {CHUNKS}")
    faults = _faults("chunks", contender, recording, CHUNKS, "message.chunk")
    return {"chunks": recording.delivered / recording.seconds, **faults}


def tools(contender):
    contender.start()
    recording = contender.turn(_warm_session(contender), f"tools {TOOL_CALLS}")
    faults = _faults("tools", contender, recording, 2 * TOOL_CALLS, "tool.updated")
    return {"tools": recording.delivered / recording.seconds, **faults}


def latency(contender):
    contender.start()
    recording = contender.turn(_warm_session(contender), f"paced {PACED_CHUNKS} 2000")
    faults = _faults("latency", contender, recording, PACED_CHUNKS, "message.chunk")
    return {"latency": median(recording.latencies_ms), **faults}


def _in_turns(repeats, works):
    """The median time of each piece of work, in ms."""
    times = [[_timed(work) for work in works] for _ in range(repeats)]
    return [1000 * median(column) for column in zip(*times, strict=True)]


def warm(contender):
    _answered(contender.first_answer())
    works = {"warm": lambda: _answered(contender.command("chunks 1"))}
    if is_ours := isinstance(contender, Ours):
        works["ls"] = partial(contender.output_of, COMMAND, "ls")
        works["import trio"] = partial(contender.output_of, sys.executable, "-c", "import trio")
    return dict(zip(works, _in_turns(7 if is_ours else 3, works.values()), strict=True))


def cold(contender):
    return {"cold": 1000 * _timed(lambda: _answered(contender.first_answer()))}


def memory(contender):
    contender.start()
    for _ in range(SESSIONS):
        _warm_session(contender)
    return {"memory": resident_mib(contender.own_processes())}


def stall(contender):
    contender.start()
    session = _warm_session(contender)
    before = peak = resident_mib(contender.own_processes())
    with ThreadPoolExecutor(1) as reader:
        turn = reader.submit(contender.turn, session, f"chunks {STALL_CHUNKS}", STALL_SECONDS)
        while not turn.done():
            peak = max(peak, resident_mib(contender.own_processes()))
            time.sleep(0.1)
    faults = _faults("stall", contender, turn.result(), STALL_CHUNKS, "message.chunk")
    return {"stall": peak - before, **faults}


def _hang(ours, session):
    if b"@h" not in ours.turn(session, "hang", until=b"@h").data:
        raise RuntimeError("a turn did not start")
    return session


def sigterm(ours):
    ours.start()
    sessions = [_hang(ours, ours.session()) for _ in range(SESSIONS)]

    def stop():
        ours.daemon.terminate()
        for _, socket in sessions:  # As clients would, they read to the close frame and hang up.
            while socket.read():
                pass
            socket.close()
        ours.daemon.wait()
        wait_for(lambda: not ours.processes(), "the agents to be gone")

    seconds = _timed(stop)
    stopped = sum(json.loads(end)["outcome"] == "stopped" for end in ours.stored("turn.ended"))
    return {"sigterm": seconds, "sigterm lost": SESSIONS - stopped}


def busy(ours):
    """The slowest of several probes, while ten floods are stored and read."""
    ours.start()
    quiet, *floods = (_warm_session(ours) for _ in range(11))
    ended = threading.Event()

    def drain(socket):
        with suppress(OSError, ValueError):
            while (data := socket.read()) and ENDED not in data:
                pass
        ended.set()

    def cancel():
        quiet[1].send("session.cancel", session_id=quiet[0])
        if b'"cancelled"' not in Recording().fill(quiet[1].read, ENDED).data:
            raise RuntimeError("the cancel did not end the turn")

    for session in floods:
        ours.turn(session, "chunks 99999999", until=b"@c")
        threading.Thread(target=drain, args=[session[1]], daemon=True).start()
    healths, cancels = [], []
    for _ in range(PROBES):
        _hang(ours, quiet)
        healths.append(_timed(ours.health))
        cancels.append(_timed(cancel))
    if ended.is_set():
        raise RuntimeError("a flood ended before the probes did")
    return {"health": 1000 * max(healths), "cancel": 1000 * max(cancels)}


def scale(ours):
    """How many times as long ten times the work takes."""
    ours.start()
    session = _warm_session(ours)
    few, many = (ours.turn(session, f"chunks {count}").seconds for count in (CHUNKS, 10 * CHUNKS))
    figures = {"scale events": many / few}

    def open_sessions(count):
        for _ in range(count):
            _warm_session(ours)

    few = _timed(open_sessions, SESSIONS // 10)
    return figures | {"scale sessions": _timed(open_sessions, SESSIONS) / few}


def sessions(small):
    """Two homes, the second with ten times the sessions, listed in alternation."""
    with type(small)() as large:
        works = {}
        for home, count in zip((small, large), LISTED_SESSIONS, strict=True):
            home.start()
            socket = WebSocket(home.port, "/ws", home.token, PATIENCE_SECONDS)
            home.closing.enter_context(closing(socket))
            for number in range(count):
                socket.ask("session.create", name=f"s{number}", agent="demo", cwd=str(home.work))
            works[f"ls {count}"] = partial(_ls, home, count)
            works[f"list {count}"] = partial(_list_as_the_console, socket, count)
        return dict(zip(works, _in_turns(7, works.values()), strict=True))


def _ls(ours, count):
    if (rows := ours.output_of(COMMAND, "ls").count(b" demo ")) != count:
        raise RuntimeError(f"ls showed {rows} of {count} sessions")


def _list_as_the_console(socket, count):
    socket.send("session.list", all=True)
    if (listed := socket.read().count(b'"last_seq"')) != count:
        raise RuntimeError(f"session.list gave {listed} of {count} sessions")


def history(small):
    """Two homes, the second with ten times the turns and events, measured in alternation."""
    with type(small)() as large:
        homes = (small, large)
        names = {home: _fill(home, turns) for home, turns in zip(homes, (20, 200), strict=True)}

        def ratio(repeats, seconds):
            pairs = [[seconds(home) for home in homes] for _ in range(repeats)]
            return median(long / short for short, long in pairs)

        def boot(home):
            home.stop()
            return _timed(home.start)

        figures = {
            "history boot": ratio(3, boot),
            "history ls": ratio(3, lambda home: _timed(home.output_of, COMMAND, "ls")),
        }
        sessions = {home: home.session(names[home]) for home in homes}
        turn = ratio(50, lambda home: home.turn(sessions[home], "chunks 1").seconds)
    return figures | {"history turn": turn}


def _fill(ours, turns):
    """Give ten sessions this many turns each, and return the id of one."""
    ours.start()
    for _ in range(10):
        session = ours.session()
        for _ in range(turns):
            _answered(ours.turn(session, "chunks 100").data)
        session[1].close()
    return session[0]


def library(ours):
    return json.loads(ours.output_of(sys.executable, "-P", Path(__file__).with_name("library.py")))
