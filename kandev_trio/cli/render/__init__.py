"""Words and layout for a terminal. Nothing here asks the supervisor anything."""
