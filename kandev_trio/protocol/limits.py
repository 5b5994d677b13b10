"""Every size limit that users can meet."""

KIB = 1024
MIB = 1024 * KIB

LINE_BYTES = 32 * MIB
FRAME_BYTES = 32 * MIB
PROMPT_BYTES = 4 * MIB
PROMPT_WITH_ATTACHMENTS_BYTES = 20 * MIB
# As JSON, which leaves room in a frame for the list of files.
PATCH_BYTES = 24 * MIB
TOOL_FIELD_BYTES = 256 * KIB
AGENT_OPTIONS = 100
CHECK_OUTPUT_BYTES = 64 * KIB
# Linux takes no single argument of more than 128 KiB.
SHELL_COMMAND_BYTES = 100 * KIB
LARGEST_AMOUNT = 10**15
QUEUED_TURNS = 100
NAME_CHARACTERS = 64
# An id, a model, a mode, a path or the like. No path on Linux is longer.
FIELD_CHARACTERS = 4096
ATTACHMENTS = 1000
# Room for the longest path, with every byte escaped.
URI_CHARACTERS = 16 * KIB
COMMAND_BYTES = 1 * MIB
# More than Linux or macOS passes to a program.
ENVIRONMENT_BYTES = 8 * MIB
MCP_SERVERS_BYTES = 1 * MIB
ITEMS = 100_000
COMMANDS_IN_LINE = 1000
WORDS_IN_LINE = 10_000
LAST_SEQ = 2**63 - 1
# Well inside what orjson encodes (255 levels) and what Python's stack allows.
JSON_DEPTH = 100
BLOCKED_HOSTS = 100
"""How many of the hosts that a sandbox refuses are told of."""
