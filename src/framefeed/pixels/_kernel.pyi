from typing import Any, TypeAlias

Matrix: TypeAlias = tuple[int, int, int, int, int, int]
Planes: TypeAlias = tuple[tuple[Any, ...], tuple[int, ...], int, int, Matrix | bool | None]
"""Buffers, their strides, the height and the width. 4:2:0 has a matrix. A packed picture has one buffer, and
says whether it is BGR. With None, it is three planes of RGB, or one of float32."""
Layout: TypeAlias = tuple[int, int, int, int, int, int, bool, bool]
"""A frame's height and width; the picture's top, left, height and width in it; float32; channels last."""
Job: TypeAlias = tuple[Planes, Any, int, Layout, Any, int]
"""A picture; an array of programs, and the row; a layout; an array of such frames, and the position."""

def paths() -> tuple[str, ...]:
    """The instruction sets that this processor has, the fastest first."""

def worker(path: str, /) -> object: ...
def render(worker: object, jobs: tuple[Job, ...], /) -> None: ...
def shrink(worker: object, jobs: tuple[tuple[Planes, Planes], ...], /) -> None: ...
