"""framefeed inside other tools."""
