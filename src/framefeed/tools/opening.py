"""From what the user gave to its inspector, through the registry of formats."""

import os
from functools import partial
from pkgutil import resolve_name
from typing import Any

from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.registry import name_of, recognise
from framefeed.inspection.datasets import DatasetInspector
from framefeed.inspection.inspector import Inspector, ReadOptions
from framefeed.mixture.file import is_mixture_file
from framefeed.tools.mixtures import MixtureInspector


def open_inspector(source: Any, options: ReadOptions, dataset_index: int | None = None) -> Inspector:
    """The inspector of a location, or with `dataset_index` that of one source of a mixture."""
    inspector = _inspector(source, options)
    if isinstance(inspector, MixtureInspector) and dataset_index is not None:
        return inspector.source(dataset_index)
    inspector.refuse("--dataset-index", dataset_index, "mixtures")
    return inspector


def _inspector(source: Any, options: ReadOptions) -> Inspector:
    if is_mixture_file(source):
        return MixtureInspector(os.fspath(source), options)
    if isinstance(source, list | tuple):
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(source).__name__}.")
    found, location, is_file = recognise(source, options.given("storage_options", "revision"))
    if is_file and options.revision is not None:
        raise BadValueError(f"{name_of(location)}: a revision is for datasets. Name it in the file's URL.")
    if found.inspector:
        inspector: Inspector = resolve_name(found.inspector)(location, options, is_file)
        return inspector
    arguments = options.given("cameras", "tolerance_s") | options.common | {"tag_name": options.revision}
    opener = partial(found.dataset_class, location, **arguments)
    meta: Any = opener(array_type="numpy").meta
    inspector = DatasetInspector(str(meta.root), "Paimon", meta, opener, meta.camera_keys, options)
    inspector.refuse("frames_by", options.given("frames_by") or None, "LeRobot datasets")
    return inspector
