"""From what the user gave to its inspector, through the registry of formats."""

import os
from pkgutil import resolve_name
from typing import Any

from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadTypeError, BadValueError
from framefeed.formats.registry import name_of, recognise
from framefeed.inspection.datasets import PLAIN
from framefeed.inspection.inspector import Inspector, ReadOptions
from framefeed.mixture.file import is_mixture_file
from framefeed.tools.mixtures import MixtureFileInspector, MixtureInspector, inspector_of


def open_inspector(source: Any, options: ReadOptions, dataset_index: int | None = None) -> Inspector:
    """The inspector of a location or an open dataset, or with `dataset_index` that of a mixture's source."""
    inspector = _inspector(source, options)
    if isinstance(inspector, MixtureInspector) and dataset_index is not None:
        return inspector.source(dataset_index)
    inspector.refuse("--dataset-index", dataset_index, "mixtures")
    return inspector


def _inspector(source: Any, options: ReadOptions) -> Inspector:
    if isinstance(source, Dataset):
        for name in options.given("revision", "storage_options", "frames_by", "tolerance_s"):
            raise BadValueError(
                f"{name} cannot be changed in an open dataset.", remedy="Pass it when you open it."
            )
        return inspector_of(source, options)
    if is_mixture_file(source):
        return MixtureFileInspector(os.fspath(source), options)
    if isinstance(source, list | tuple):
        raise BadTypeError(f"The source must be a path, a URL or a Hub id, not {type(source).__name__}.")
    found, location, is_file = recognise(source, options.given("storage_options", "revision"))
    if is_file and options.revision is not None:
        raise BadValueError(f"{name_of(location)}: a revision is for datasets. Name it in the file's URL.")
    if found.inspector:
        inspector: Inspector = resolve_name(found.inspector)(location, options, is_file)
        return inspector
    arguments = PLAIN | options.common | options.given("cameras", "frames_by")
    if "tolerance_s" in found.parameters:
        arguments |= options.given("tolerance_s")
    if options.revision is not None:
        arguments[found.revision_option or "revision"] = options.revision
    found.check_options(arguments, f"{name_of(location)} is {found.noun}, which")
    inspector = inspector_of(found.dataset_class(location, **arguments), options)
    inspector.locations.append(name_of(location))
    return inspector
