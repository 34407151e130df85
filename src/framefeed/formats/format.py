"""What a format says of itself to the registry, and what it is shown of a place that it may recognise."""

import importlib
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from framefeed.arguments import check_keys
from framefeed.dataset.dataset import Dataset
from framefeed.dataset.options import Options
from framefeed.errors import BadValueError, FramefeedError, MissingFileError
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access, ByteSpan, Folder, Source
from framefeed.storage.urls import is_hub_id, scheme_of, suffix_of


@dataclass(frozen=True)
class Format:
    """One format. The module that holds this record is imported with framefeed, so it must not load PyArrow.

    Its dataset class takes a location first, and then options by name.
    """

    name: str
    """Its key in a mixture's TOML file."""
    noun: str
    """What messages call it, such as "a Paimon table"."""
    recognises: Callable[["Place"], bool]
    """It may raise an error of kind `missing_file` or `wrong_format` to say why not. The registry raises that
    error if no other format recognises the place."""
    public_names: Mapping[str, str]
    """From each name that it adds to `framefeed` to that name's module. The first is its dataset class."""
    suffixes: tuple[str, ...] = ()
    """A URL that ends in one of these is taken for a file, and not for a folder."""
    takes_lists: bool = False
    """Whether its class takes a list of places as well as one."""
    sorts_as_text: bool = False
    """Whether "run_10" comes before "run_2" among the matches of a pattern. Saved orders rest on that."""
    takes_hub_ids: bool = False
    """Whether its class resolves `owner/name` itself. Other classes are given the id's `hf://` URL."""
    revision_option: str | None = None
    """The argument, if any, that a command's `--revision` stands for."""
    inspector: str | None = None
    """For a format with checks of its own, the "module:name" that gives the `Inspector` of a location.
    It takes the location, the `ReadOptions`, and whether the location is one file. Without it, the commands
    open the dataset and use the general checks."""
    dataset_inspector: str | None = None
    """The "module:name" that gives the `Inspector` of an open dataset, from it and the `ReadOptions`."""

    @property
    def dataset_class(self) -> Callable[..., Dataset]:
        """The class, which is imported on first use."""
        name, module = next(iter(self.public_names.items()))
        found: Callable[..., Dataset] = getattr(importlib.import_module(module), name)
        return found

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The arguments of its class, but for the location. `**options` stands for every dataset's."""
        own = dict(list(inspect.signature(self.dataset_class).parameters.items())[1:])
        return own | dict(inspect.signature(Options).parameters) if own.pop("options", None) else own

    def check_options(self, names: Collection[str], subject: str, also: Collection[str] = ()) -> None:
        """Refuse a name that neither its class nor `also` has, and the lack of one that its class needs."""
        parameters = self.parameters
        check_keys(names, [*also, *parameters], subject)
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in names:
                raise BadValueError(f"{subject} needs {key}.", remedy="Add it.")


@dataclass(frozen=True)
class Place:
    """What a user gave as a dataset. It is opened when a format first looks at it, and only once."""

    location: Any
    """A path, a URL, a Hub id, a `ByteSpan`, or an object of some format's own library."""
    options: Mapping[str, Any] = field(repr=False)
    """The dataset's arguments. Some say where it is, or how to reach it."""
    file_suffixes: Collection[str]

    @cached_property
    def access(self) -> Access:
        return Access(storage_options=self.options.get("storage_options"))

    @cached_property
    def is_file(self) -> bool:
        """Raises MissingFileError for a path that does not exist and cannot be an id on the Hub."""
        if not isinstance(text := self.location, str):
            return isinstance(text, ByteSpan)
        is_named_as_file = suffix_of(text) in self.file_suffixes
        if ":/" in text:
            return is_named_as_file
        if os.path.exists(path := os.path.expanduser(text)):
            return not os.path.isdir(path)
        if is_named_as_file or not is_hub_id(text):
            cause, remedy = f"{text}: no such file or folder.", "Give a path, a URL or a Hub id."
            raise MissingFileError(cause, kind="missing_file", file=text, remedy=remedy)
        return False

    @property
    def url(self) -> Any:
        """The location, with a Hub id written as its URL."""
        is_id = isinstance(self.location, str) and not self.is_file and is_hub_id(self.location)
        return f"hf://datasets/{self.location}" if is_id else self.location

    @cached_property
    def file(self) -> Source | None:
        """None unless it is a file."""
        return open_source(self.location, self.access) if self.is_file else None

    @cached_property
    def folder(self) -> Folder | None:
        """None unless it is a folder that can be opened."""
        if isinstance(self.location, str) and not self.is_file:
            revision = self.options.get("revision") if scheme_of(self.url) == "hf" else None
            with suppress(FramefeedError):
                return open_folder(self.url, self.access, revision=revision)
        return None

    @cached_property
    def first_files(self) -> list[str]:
        """The files nearest a folder's top. It is empty for a file, and where the storage cannot list."""
        with suppress(FramefeedError):
            return self.folder.first_files() if self.folder else []
        return []

    def holds(self, relative: str) -> bool:
        """Whether it is a folder that has this file."""
        with suppress(FramefeedError):
            return self.folder is not None and self.folder.open(relative) is not None
        return False
