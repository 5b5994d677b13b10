"""The log of the commands that are the supervisor themselves."""

import logging
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from kandev_trio.cli.render import text
from kandev_trio.protocol import limits

FILE_BYTES = 2 * limits.MIB
_IDS = ("session_id", "turn_id")


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: found for name in _IDS if (found := getattr(record, name, None))}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={found}" for name, found in _ids(record).items())
        return f"{_time(record)} {record.levelname} {text.safe(record.message)}{ids}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname, "logger": record.name}
        line["message"] = super().format(record).encode(errors="replace").decode()
        return text.json_line(line | _ids(record)).rstrip()


def start_logging(level: int, log_format: str = "text", file: Path | None = None) -> None:
    """Log to stderr, or to `file`, of which one full predecessor is kept."""
    handler: logging.Handler = logging.StreamHandler()
    if file:
        handler = _PrivateLog(file, maxBytes=FILE_BYTES, backupCount=1, encoding="utf-8")
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=level, handlers=[handler])
    logging.raiseExceptions = False  # A full disk or a closed terminal costs log lines, no more.


class _PrivateLog(RotatingFileHandler):
    def rotate(self, source: str, dest: str) -> None:
        super().rotate(source, dest)
        Path(source).touch(0o600)
