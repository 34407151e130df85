"""The libraries that only some formats need, which are installed as extras."""

import importlib
from typing import Any

from framefeed.errors import UnavailableError


def import_extra(module: str, extra: str, what: str) -> Any:
    """`what` says what was found, as in "/data is a Paimon table"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{what}, and {module.partition('.')[0]} cannot be imported to read it ({error}).",
            kind="missing_extra",
            remedy=f"Run `pip install 'framefeed[{extra}]'`.",
        ) from None
