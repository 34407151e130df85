import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

from framefeed.codecs.decoder import CodecError
from framefeed.codecs.images import _pillow_errors
from framefeed.columns.parquet import parse_errors
from framefeed.errors import BadValueError, FramefeedError, errors_at, errors_within
from framefeed.formats.lerobot_base.libraries import PinnedFiles, library_errors
from framefeed.formats.zarr.codecs import decoding
from framefeed.video.containers import _naming_errors
from framefeed.video.track import ContainerError


@pytest.mark.parametrize(
    ("block", "kind"),
    [
        (partial(errors_at, 1), BadValueError),
        (partial(errors_within, "a dataset"), BadValueError),
        (partial(parse_errors, "a file", "JSON"), ValueError),
        (partial(library_errors, "a table", False, ""), RuntimeError),
        (PinnedFiles("a table", True, "").errors, RuntimeError),
        (partial(decoding, "a chunk"), ValueError),
        (_pillow_errors, OSError),
        (partial(_naming_errors, SimpleNamespace(name="a video")), ContainerError),
    ],
)
def test_an_error_that_is_translated_and_caught_keeps_nothing_alive(block, kind):
    class Dataset:
        pass

    def read(dataset):
        with block():
            raise kind("it is wrong")

    gc.disable()  # A collection would hide a cycle.
    try:
        alive = weakref.ref(dataset := Dataset())
        try:  # noqa: SIM105
            read(dataset)
        except (FramefeedError, CodecError):
            pass
        del dataset
        assert alive() is None
    finally:
        gc.enable()
