"""obstore, in a form that works in a forked child.

obstore's threads start once for each loaded copy of its native library. A forked child inherits a copy
whose threads are gone, and hangs on its first request. So a process that finds the library loaded
already loads a copy of its own.
"""

import importlib
import importlib.util
import os
import shutil
import sys
import tempfile
from importlib.machinery import ExtensionFileLoader
from typing import Any

from framefeed.errors import UnavailableError
from framefeed.process import ProcessLocal
from framefeed.storage.mapping import HAS_MEMORY_FILES, create_memory_file

_NATIVE = "obstore._obstore"
# Loading the library puts these into sys.modules.
_SUBMODULES = ("obstore._store", "obstore.exceptions")


def _load() -> Any:
    if _NATIVE not in sys.modules:
        return importlib.import_module(_NATIVE)
    installed = {name: sys.modules[name] for name in _SUBMODULES if name in sys.modules}
    try:
        if HAS_MEMORY_FILES:
            # The descriptor stays open, since the dynamic loader knows a library by its path.
            return _load_copy(f"/proc/self/fd/{create_memory_file('obstore')}")
        with tempfile.TemporaryDirectory() as folder:
            return _load_copy(os.path.join(folder, "_obstore.so"))
    except (OSError, ImportError) as error:
        raise UnavailableError(
            f"obstore cannot be loaded afresh in this process ({error}). Leave num_workers at 0, or pass "
            'multiprocessing_context="spawn", and do not import obstore before framefeed reads.'
        ) from None
    finally:
        sys.modules.update(installed)


def _load_copy(path: str) -> Any:
    shutil.copyfile(str(sys.modules[_NATIVE].__file__), path)
    loader = ExtensionFileLoader(f"framefeed_{os.getpid()}._obstore", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


obstore = ProcessLocal(_load)
"""`obstore.get()` is the native module: `get`, `list` and `sign`, and the stores in `_store`."""
