"""Clips from plain video files."""
