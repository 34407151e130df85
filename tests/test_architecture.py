import ast
import graphlib
import re
from pathlib import Path

import framefeed

SOURCE = Path(framefeed.__file__).parent
# From the bottom up. A package imports only those before it. The other modules at the top come first.
LAYERS = [
    *("storage", "pixels", "codecs", "gpu", "engine", "cache", "video", "samples", "loader", "dataset"),
    *(
        "columns",
        "inspection",
        "formats",
        "mixture",
        "opening",
        "ray",
        "tools",
        "integrations",
        "__init__",
        "cli",
        "__main__",
    ),
]
LEVELS = {name: level for level, name in enumerate(LAYERS, 1)}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant):  # A module that is named in a string is imported late.
            names = (
                re.findall(r"\Aframefeed(?:\.\w+)+", str(node.value)) if " " not in str(node.value) else []
            )
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("framefeed."))


def test_imports_point_one_way():
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in SOURCE.rglob("*.py")
        for name in imported_names(path)
    }
    assert ("formats", "engine") in edges
    assert not [(a, b) for a, b in edges if a != b and b in LEVELS and LEVELS[b] >= LEVELS.get(a, 0)]


def foreign_private_members(path):
    """Private attributes of anything but `self`, private imports, and private names given to `getattr`."""
    names = [part for name in imported_names(path) for part in name.split(".")]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names.append(node.attr)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            names.append(str(getattr(node.args[1], "value", "")))
    return [name for name in names if name.startswith("_") and not name.endswith("__")]


def test_the_commands_and_ray_use_no_private_member_of_another_package():
    assert "_driver" in foreign_private_members(SOURCE / "mixture/mixture.py")
    paths = [
        *SOURCE.glob("cli/*.py"),
        *SOURCE.glob("tools/*.py"),
        *SOURCE.glob("inspection/*.py"),
        *SOURCE.glob("integrations/*/*.py"),
        SOURCE / "ray.py",
    ]
    assert {path.name: names for path in paths if (names := foreign_private_members(path))} == {}


def test_only_one_module_runs_ffmpegs_scaler():
    """PyAV's own way starts threads, which hang a forked child."""
    scaling = re.compile(r"\.(reformat|to_ndarray|to_image|to_rgb)\(")
    assert [path.name for path in SOURCE.rglob("*.py") if scaling.search(path.read_text())] == ["convert.py"]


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
    assert "framefeed.engine.plan" in imports["framefeed.engine.engine"]
    assert "framefeed.formats.clips.format" in imports["framefeed.formats.registry"]
    graphlib.TopologicalSorter(imports).prepare()


def test_no_formats_import_each_other_in_a_circle():
    imports = {
        folder.name: {
            name.split(".")[2]
            for path in folder.glob("*.py")
            for name in imported_names(path)
            if name.startswith("framefeed.formats.")
        }
        - {folder.name}
        for folder in (SOURCE / "formats").iterdir()
    }
    assert "lerobot_base" in imports["lance"]
    graphlib.TopologicalSorter(imports).prepare()


def test_only_the_executor_runs_work_on_threads():
    """The other three each wait on a descriptor or a clock."""
    starting = re.compile(r"Thread\(|PoolExecutor")
    names = sorted(path.name for path in SOURCE.rglob("*.py") if starting.search(path.read_text()))
    assert names == ["curl.py", "executor.py", "process.py", "server.py"]
