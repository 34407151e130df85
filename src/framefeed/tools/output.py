"""Writing the files that a command makes."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from framefeed.errors import BadValueError, StorageError
from framefeed.storage.stored import lies_in


def refuse_inside(path: Path, sources: list[str]) -> None:
    if any(lies_in(path, source) for source in sources):
        raise BadValueError(
            f"{path} lies in the source or in a dataset, which are never written to. Pass --output."
        )


def refuse_existing(path: Path, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise StorageError(f"{path} exists. Pass --overwrite to replace it, or choose another --output.")


def write_file(path: Path, data: bytes | memoryview, overwrite: bool) -> None:
    """Write the whole file or none of it. A link is replaced, never followed."""
    target = path.with_name(f".{path.name}.{os.getpid()}.part") if overwrite else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("xb")
        try:
            with file:
                file.write(data)
            target.replace(path)
        except BaseException:
            with suppress(OSError):
                target.unlink()
            raise
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} cannot be written: {error}. Choose another --output.") from None


def encoded(image: Any, image_format: str, **options: Any) -> memoryview:
    """A Pillow image as a file's bytes."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getbuffer()
