"""Whole: what anyone has seen is in the journal, and no reader misses an event."""

from collections import Counter

from tests.chaos.checker.evidence import having, of_type, when


def check(evidence):
    for session, events in evidence.journals.items():
        if [event["seq"] for event in events] != list(range(1, len(events) + 1)):
            yield f"{session}: seq has a gap"
        yield from _acknowledgements(evidence, session, events)
        yield from _permissions(evidence, session, events)
        yield from _chunks(evidence, session, events)
    yield from _readers(evidence)
    yield from _deliveries(evidence)
    for turn in evidence.turns:
        yield from _last_output(evidence, turn)


def _readers(evidence):
    seen, journals = {}, evidence.journals | evidence.work_journals
    for note in evidence.noted("saw"):
        seen.setdefault(note["reader"], []).extend(note["events"])
    for reader, events in seen.items():
        session = reader.split("/")[0]
        if session in evidence.removed:
            if [event["seq"] for event in events] != list(range(1, len(events) + 1)):
                yield f"reader {reader} missed an event, or saw one twice"
            continue
        journal = journals[session]
        for index, event in enumerate(events):
            stored = journal[index] if index < len(journal) else None
            if event != stored:
                yield f"reader {reader} saw {event}, where the journal has {stored}"
                break
    # A reader that is too slow for a shutdown is cut off, and goes on after the next boot. One
    # that was told that it has read everything must have.
    for note in evidence.noted("read_all"):
        journal = journals.get(note["reader"].split("/")[0], [])
        for event in journal[note["seq"] : note["seq"] + 1]:
            if _is_of_the_boot_that_ended(evidence, event, note):
                yield f"reader {note['reader']} was dismissed before seq {event['seq']}"


def _is_of_the_boot_that_ended(evidence, event, dismissal):
    run, at = dismissal["run"], when(event)
    if at > dismissal["at"]:
        return False
    # After a restart the next boot may be writing already. It begins with a resumed turn.
    resumes = "--resume-stopped" in evidence.noted("spawn", run=run)[0]["flags"]
    return not (resumes and event["type"] == "turn.queued")


def _acknowledgements(evidence, session, events):
    queued = {event["turn_id"]: event["prompt"] for event in of_type(events, "turn.queued")}
    for request in evidence.requests("session.prompt", session):
        if "response" in request and not _is_stored(evidence, request, queued):
            yield f"{session}: the acknowledged prompt {request['prompt']!r} is not stored"
        is_refused = not evidence.heeded("session.prompt", session, prompt=request["prompt"])
        if is_refused and request["prompt"] in queued.values():
            yield f"{session}: the refused prompt {request['prompt']!r} is stored"
    for request in evidence.requests("session.resume", session):
        for turn in request.get("response", {}).get("turns", ()):
            if turn["id"] not in queued:
                yield f"{session}: the acknowledged turn {turn['id']} is not stored"


def _is_stored(evidence, request, queued):
    """An interruption may share its follow-up with other feedback, or lose it to a cancel."""
    turn_id = request["response"]["turn_id"]
    if not request.get("interrupt"):
        return queued.get(turn_id) == request["prompt"]
    is_cancelled = any(turn.id == turn_id and turn.reason == "user" for turn in evidence.turns)
    return is_cancelled or request["prompt"] in queued.get(turn_id, "").split("\n\n")


def _permissions(evidence, session, events):
    resolved = {e["permission_id"]: e for e in of_type(events, "permission.resolved")}
    by_title = {
        event["title"]: resolved.get(event["permission_id"], {})
        for event in of_type(events, "permission.requested")
    }
    answers = evidence.done("permitted", session=session)
    for verb, notes in (("stored", of_type(events, "permission.requested")), ("answered", answers)):
        for title, count in Counter(note["title"] for note in notes).items():
            if count > 1:
                yield f"{session}: the request {title!r} was {verb} {count} times"
    for heard in answers:
        stored = by_title.get(heard["title"], {}).get("option_id")
        if stored != heard["option"]:
            yield f"{session}: the agent heard {heard['option']}, and the journal has {stored}"
    for request in evidence.requests("permission.respond", session):
        stored = resolved.get(request["permission_id"], {}).get("option_id")
        if "response" in request and stored != request["option_id"]:
            yield f"{session}: the acknowledged answer to {request['permission_id']} is not stored"


def _deliveries(evidence):
    started = {(turn.pid, turn.number): turn for turn in evidence.turns if turn.number}
    for prompt in evidence.done("prompt"):
        turn = started.get((prompt["pid"], prompt["number"]))
        is_stored = turn and turn.may_be_sent_as(prompt["text"])
        if not is_stored and prompt["session"] not in evidence.removed:
            yield f"an agent got {prompt['text']!r}, and no turn.started says so"


def _chunks(evidence, session, events):
    """Each answer's chunks are numbered, and stored in order, once, and in no other turn."""
    owners = {(f"{turn.pid}.{turn.number}", turn.id) for turn in evidence.turns}
    owners |= {  # What was said in a long cut may be stored in a turn that takes it up.
        (f"{turn.last_sent.pid}.{turn.last_sent.number}", turn.id)
        for turn in evidence.turns
        if turn.takes_up and evidence.machine_of(turn)
    }
    counts = {}
    for event in of_type(events, "message.chunk"):
        answer, _, number = event["text"].partition(":")
        is_in_place = event["turn_id"] is None or (answer, event["turn_id"]) in owners
        if number != str(counts.get(answer, 0)) or not is_in_place:
            yield f"{session}: chunk {event['text']!r} is out of place at seq {event['seq']}"
            return
        counts[answer] = int(number) + 1


def _last_output(evidence, turn):
    """When the agent itself ended the turn, by answering or dying, all that it wrote is kept."""
    is_whole = turn.was_heard_out
    for sent in evidence.done_in(turn, "sent"):
        stored = len(having(of_type(turn.events, sent["type"]), **sent["fields"]))
        if stored > 1 or (is_whole and not stored):
            yield f"{turn} has the {sent['type']} {sent['fields']} {stored} times"
    if is_whole:
        said = max((note["chunks"] for note in evidence.done_in(turn, "said")), default=0)
        if (stored := len(of_type(turn.events, "message.chunk"))) < said:
            yield f"{turn} has {stored} of {said} chunks"
