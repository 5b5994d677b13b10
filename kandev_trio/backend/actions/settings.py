"""The requests that read sessions and change their settings."""

import attrs

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.session import transitions
from kandev_trio.storage.store import Store


def get_session(sessions: Sessions, request: r.GetSession) -> SessionInfo:
    return sessions.find(request.session_id).info


def list_sessions(sessions: Sessions, request: r.ListSessions) -> r.SessionList:
    found = [session.info for session in sessions.every()]
    found = [each for each in found if request.all or not each.archived]
    found.sort(key=lambda session: session.updated_at, reverse=True)
    if request.cwd is not None:
        found = [each for each in found if request.cwd in (each.cwd, each.origin)]
    return r.SessionList(sessions=tuple(found))


async def update_session(
    sessions: Sessions, environments: Environments, store: Store, request: r.UpdateSession
) -> SessionInfo:
    session = sessions.find(request.session_id)
    session.apply(
        transitions.change_settings,
        attrs.asdict(
            session.state.record.changed_by(request),  # type: ignore  # FIXME
            recurse=False,
            filter=lambda f, _: "setting" in f.metadata,
        ),
    )
    environments.keep(session, request.env)
    await store.committed()
    return session.info
