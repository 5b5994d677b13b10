"""The client of a running daemon."""
