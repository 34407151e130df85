"""Uploads to a CUDA device, and decoding and conversion on it.

Its modules import torch, so they are imported only once a GPU is asked for. Every call that needs real
hardware is in `device.py`; the rest runs on any torch device.
"""

import re
from typing import TYPE_CHECKING, Any

from framefeed.errors import BadValueError, UnavailableError

if TYPE_CHECKING:
    from framefeed.gpu.backend import Backend


def open_backend(device: Any, hardware_decode: str) -> "Backend | None":
    """The backend for a `device` argument, or None for the CPU."""
    name = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]{1,3}))?", str(device))
    if name is None:
        raise BadValueError(f'device must be "cpu", "cuda", "cuda:N" or such a torch.device, not {device!r}.')
    if not name[1]:
        if hardware_decode == "require":
            raise BadValueError('hardware_decode="require" needs a GPU. Pass device="cuda" too.')
        return None
    try:
        import torch  # noqa: F401
    except ImportError:
        raise UnavailableError(
            "The GPU cannot be used: torch is not installed. Install a CUDA build of it, "
            'or pass device="cpu".'
        ) from None
    from framefeed.gpu.backend import Backend
    from framefeed.gpu.device import find_device

    return Backend(find_device(int(name[2]) if name[2] else None, hardware_decode), hardware_decode)
