"""MCAP recordings as a front on the engine."""
