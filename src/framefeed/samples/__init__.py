"""Samples over any source: the source protocol, metadata, windows, sample numbers and statistics."""
