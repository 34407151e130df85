"""The MCAP container."""
