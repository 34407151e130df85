"""Hugging Face's folder."""

import os
from pathlib import Path


def hub_home() -> Path:
    """Hugging Face's own folder, which framefeed only reads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HOME") or default).expanduser()
