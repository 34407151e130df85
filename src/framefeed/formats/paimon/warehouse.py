"""From what a user gave to pypaimon's table, and from the URIs in its rows to bytes."""

import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from framefeed.errors import BadTypeError, BadValueError, FramefeedError, MissingFileError
from framefeed.extras import import_extra
from framefeed.formats.lerobot_base.libraries import library_errors, plain_settings
from framefeed.storage.formats import wrong_folder
from framefeed.storage.locations import open_folder
from framefeed.storage.options import remote_options
from framefeed.storage.source import Access, Folder
from framefeed.storage.urls import scheme_of

S3_SCHEMES = ("s3", "s3a")
_GIVE_A_TABLE = "Give a table's folder, such as WAREHOUSE/default.db/NAME, or pypaimon's table."
# By obstore's name, what Paimon calls each setting. It takes any of the prefixes.
_S3_NAMES = {
    "access_key_id": ("accessKeyId", "access-key", "access.key"),
    "secret_access_key": ("accessKeySecret", "secret-key", "secret.key"),
    "session_token": ("securityToken", "session-token", "session.token", "security-token", "security.token"),
    "endpoint": ("endpoint",),
    "region": ("region",),
}
_S3_PREFIXES = ("fs.s3.", "s3.", "s3a.", "fs.s3a.")
_PATH_STYLE = ("path-style-access", "path.style.access")


def local_path(uri: str) -> str | None:
    """None if it is not on this machine's disks."""
    if uri.startswith("file:/"):
        return unquote(urlsplit(uri).path)
    return None if scheme_of(uri) else uri


def catalog_and_table(table: Any, access: Access) -> tuple[Any, Any]:
    """pypaimon's catalog, and the table a level below its multimodal one."""
    if isinstance(table, str | os.PathLike):
        return _at(os.fspath(table), access)
    if not (hasattr(table, "raw_table") and hasattr(table, "catalog")):
        raise BadTypeError(
            f"table must be what pypaimon.multimodal.connect(...).get_table(NAME) gives, or the path or URL "
            f"of a table's folder, not {type(table).__name__}."
        )
    options = catalog_options(table.catalog)
    path = options and local_path(options["warehouse"])
    if options and path and not os.path.isabs(path):  # It would move with the working directory.
        return _connected(options | {"warehouse": os.path.abspath(path)}, table.identifier, table.identifier)
    return table.catalog, table.raw_table


def catalog_options(catalog: Any) -> dict[str, Any] | None:
    """None unless they say how to reach the files. A catalog on a server gives out tokens instead."""
    return dict(catalog.catalog_options.to_map()) if type(catalog).__name__ == "FileSystemCatalog" else None


def _at(location: str, access: Access) -> tuple[Any, Any]:
    folder = open_folder(local_path(location) or location, access)
    try:
        folder.open("schema/schema-0")
    except MissingFileError:
        cause = f"{folder.name} is not a Paimon table: it has no schema/schema-0."
        missing = MissingFileError(cause, kind="missing_file", file=folder.name, remedy=_GIVE_A_TABLE)
        raise (
            _lerobot_folder(folder) or wrong_folder(folder, "a Paimon table", MissingFileError) or missing
        ) from None
    warehouse, database, name = f"//{folder.name}".rsplit("/", 2)
    if not database.endswith(".db"):
        cause = f"{folder.name} is a Paimon table, but not in a warehouse, with its metadata beside it."
        raise BadValueError(cause, kind="wrong_format", file=folder.name, remedy=_GIVE_A_TABLE)
    options = {"warehouse": warehouse[2:] or "/"}
    if scheme_of(folder.name) in S3_SCHEMES:
        settings = plain_settings(folder.name, remote_options(access.storage_options))
        options |= {f"fs.s3.{names[0]}": settings[key] for key, names in _S3_NAMES.items() if key in settings}
        is_virtual = settings.get("virtual_hosted_style_request") == "true"
        if is_virtual and "endpoint" in settings:  # obstore's then names the bucket, and Paimon's does not.
            bucket = urlsplit(folder.name).netloc
            options["fs.s3.endpoint"] = settings["endpoint"].replace(f"//{bucket}.", "//")
        options["fs.s3.path-style-access"] = str(not is_virtual).lower()
    elif folder.is_remote:
        raise BadValueError(
            f"{folder.name} is a Paimon table, which opens by its URL only on S3.",
            kind="unsupported",
            file=folder.name,
            remedy="Connect with pypaimon and pass its table, or download the warehouse.",
        )
    return _connected(options, f"`{database.removesuffix('.db')}`.`{name}`", folder.name)


def _lerobot_folder(folder: Folder) -> FramefeedError | None:
    with suppress(FramefeedError):
        folder.open("meta/info.json")
        cause = f"{folder.name} cannot be read as a Paimon table: it is a LeRobot dataset."
        return BadValueError(cause, kind="wrong_format", file=folder.name, remedy="Use ff.LeRobotDataset.")
    return None


def _connected(options: Mapping[str, Any], identifier: str, name: str) -> tuple[Any, Any]:
    pypaimon = import_extra("pypaimon.multimodal", "paimon", f"{name} is a Paimon table")
    with library_errors(name, local_path(options["warehouse"]) is None, "Restore it."):
        catalog = pypaimon.connect(options=options).catalog
        return catalog, catalog.get_table(identifier)


def s3_options(catalog: Mapping[str, Any], bucket: str) -> dict[str, Any]:
    """A catalog's settings for S3, as `storage_options`."""

    def first(names: tuple[str, ...]) -> Any:
        return next(filter(None, (catalog.get(each + name) for each in _S3_PREFIXES for name in names)), None)

    options = {key: value for key, names in _S3_NAMES.items() if (value := first(names))}
    if endpoint := options.get("endpoint"):
        url = urlsplit(endpoint if "://" in endpoint else f"https://{endpoint}")
        if str(first(_PATH_STYLE)).lower() != "true" and not _is_address(url.hostname or ""):
            url = url._replace(netloc=f"{bucket}.{url.netloc}")
            options["virtual_hosted_style_request"] = True
        options["endpoint"] = url.geturl()
    return options


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
