"""The user's cache folder. Everything that framefeed persists lies in a subfolder of it."""

import os
from pathlib import Path


def cache_home() -> Path:
    """$FRAMEFEED_CACHE_HOME, or else framefeed in $XDG_CACHE_HOME or ~/.cache. It may not exist yet."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "framefeed")
    return Path(os.path.expanduser(os.environ.get("FRAMEFEED_CACHE_HOME") or default))


def hub_home() -> Path:
    """Hugging Face's own folder, which framefeed only reads."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HOME") or default).expanduser()
