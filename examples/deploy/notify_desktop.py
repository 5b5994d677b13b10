#!/usr/bin/env python3
"""A `notify_command` that shows a desktop notification, through libnotify's notify-send."""

import html
import json
import subprocess
import sys

event = json.load(sys.stdin)
name = event.get("session_name")
match event["type"]:
    case "permission.requested":
        summary, detail = f"{name} needs approval", event["title"]
    case "turn.stalled":
        summary, detail = f"{name} has gone silent", event["title"] or ""
    case "turn.ended":
        summary, detail = f"{name}: {event['outcome']}", event["reason"]
    case _:
        summary, detail = "The agent runtime has stopped", "Saved data is safe."
# The body may be read as markup, and an agent wrote it.
command = ["notify-send", "--app-name=kandev-trio", "--", summary, html.escape(detail)]
sys.exit(subprocess.call(command))
