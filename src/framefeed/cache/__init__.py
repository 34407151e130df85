"""The frame cache: decoded frames kept in memory or on disk, for all of a machine's processes."""
