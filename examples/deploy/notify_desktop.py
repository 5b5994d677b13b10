#!/usr/bin/env python3
"""A `notify_command` that shows a desktop notification, through libnotify's notify-send."""

import html
import json
import subprocess
import sys

event = json.load(sys.stdin)
summary = f"{event.get('session_name', 'kandev-trio')}: {event['type']}"
detail = event.get("title") or event.get("outcome") or event.get("reason") or ""
# The body may be read as markup, and an agent wrote the title.
subprocess.run(
    ["notify-send", "--app-name=kandev-trio", "--", summary, html.escape(detail)], check=True
)
