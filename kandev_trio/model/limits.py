"""Every size limit that users can meet."""

KIB = 1024
MIB = 1024 * KIB

LINE_BYTES = 32 * MIB
FRAME_BYTES = 32 * MIB
PROMPT_BYTES = 4 * MIB
PROMPT_WITH_ATTACHMENTS_BYTES = 20 * MIB
TOOL_FIELD_BYTES = 256 * KIB
QUEUED_TURNS = 100
NAME_CHARACTERS = 64
# Well inside what orjson encodes (255 levels) and what Python's stack allows.
JSON_DEPTH = 100
