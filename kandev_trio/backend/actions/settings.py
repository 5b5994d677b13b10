"""The requests that read sessions and change their settings."""

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import requests as r
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.session import transitions


def get_session(sessions: Sessions, request: r.GetSession) -> SessionInfo:
    return sessions.find(request.session_id).info


def list_sessions(sessions: Sessions, request: r.ListSessions) -> r.Sessions:
    found = [session.info for session in sessions.every()]
    found = [each for each in found if request.all or not each.archived]
    found.sort(key=lambda session: session.updated_at, reverse=True)
    if request.cwd is not None:
        found = [each for each in found if request.cwd in (each.cwd, each.origin)]
    return r.Sessions(sessions=tuple(found))


async def update_session(
    sessions: Sessions, environments: Environments, store: Store, request: r.UpdateSession
) -> SessionInfo:
    session = sessions.find(request.session_id)
    session.apply(transitions.change_settings, request.settings())
    environments.keep(session, request.env)
    await store.committed()
    return session.info
