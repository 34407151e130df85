import ast
import graphlib
import re
from pathlib import Path

import framefeed

SOURCE = Path(framefeed.__file__).parent
# Modules at the top of the package are level 0, but for those that gather the fronts.
LEVELS = {
    "storage": 1,
    "pixels": 1,
    "engine": 2,
    "video": 3,
    "loading": 4,
    "lerobot": 5,
    "recording": 5,
    "ray": 6,
    "cli": 7,
}
LEVELS |= {"__init__": 6, "__main__": 8}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("framefeed."))


def test_imports_point_one_way():
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in SOURCE.rglob("*.py")
        for name in imported_names(path)
    }
    assert ("lerobot", "engine") in edges
    assert not [(a, b) for a, b in edges if a != b and b in LEVELS and LEVELS[b] >= LEVELS.get(a, 0)]


def test_only_one_module_runs_ffmpegs_scaler():
    """PyAV's own way starts threads, which hang a forked child."""
    scaling = re.compile(r"\.(reformat|to_ndarray|to_image|to_rgb)\(")
    assert [path.name for path in SOURCE.rglob("*.py") if scaling.search(path.read_text())] == ["pixels.py"]


def test_no_modules_import_each_other_in_a_circle():
    modules = {
        ".".join(("framefeed", *path.relative_to(SOURCE).with_suffix("").parts)): path
        for path in SOURCE.rglob("*.py")
    }
    imports = {
        module: {each for name in imported_names(path) for each in (name, name.rpartition(".")[0])}
        & modules.keys()
        for module, path in modules.items()
    }
    assert "framefeed.engine.read" in imports["framefeed.engine.engine"]
    graphlib.TopologicalSorter(imports).prepare()


def test_only_the_executor_runs_work_on_threads():
    """The other three each wait on a descriptor or a clock."""
    starting = re.compile(r"Thread\(|PoolExecutor")
    names = sorted(path.name for path in SOURCE.rglob("*.py") if starting.search(path.read_text()))
    assert names == ["curl.py", "executor.py", "helper.py", "server.py"]
