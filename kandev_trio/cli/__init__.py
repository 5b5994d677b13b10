"""The kandev-trio command."""
