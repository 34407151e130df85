"""Bytes from wherever they lie. Nothing here knows about video."""
