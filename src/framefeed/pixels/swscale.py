"""FFmpeg's conversion to planar RGB, straight into a caller's array.

PyAV converts only into a frame of its own, and copying that out costs nearly as much as converting. So
this calls the libswscale that PyAV has loaded, through functions whose signatures have never changed.
"""

import ctypes
import weakref
from typing import Any

import av
import av.video.reformatter
import numpy as np
from numpy.typing import NDArray

# FFmpeg's vector code writes whole, aligned groups of this many pixels.
ALIGNMENT = 16
_BILINEAR = 2
_UNIT = 1 << 16
_Pointers = ctypes.c_void_p * 4
_Strides = ctypes.c_int * 4

# Symbols are looked up in the libraries that this module of PyAV depends on.
_library = ctypes.CDLL(av.video.reformatter.__file__)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _library))


_int, _pointer = ctypes.c_int, ctypes.c_void_p
_format_number = _function("av_get_pix_fmt", _int, ctypes.c_char_p)
_new_context = _function("sws_getContext", _pointer, *[_int] * 7, *[_pointer] * 3)
_free_context = _function("sws_freeContext", None, _pointer)
_coefficients = _function("sws_getCoefficients", _pointer, _int)
_set_colours = _function("sws_setColorspaceDetails", _int, _pointer, _pointer, _int, _pointer, *[_int] * 4)
_scale = _function("sws_scale", _int, _pointer, _pointer, _pointer, _int, _int, _pointer, _pointer)


class PlanarConverter:
    """For one kind of three-plane, 8-bit frame, whose width is a multiple of `ALIGNMENT`. One thread."""

    def __init__(self, name: str, size: tuple[int, int], colorspace: int, color_range: int) -> None:
        height, width = size
        self.shape = (3, height, width)
        # The "j" formats are the plain ones in full range.
        source, target = _format_number(name.replace("yuvj", "yuv").encode()), _format_number(b"gbrp")
        self._context = _new_context(
            width, height, source, width, height, target, _BILINEAR, None, None, None
        )
        if not self._context:
            raise MemoryError("libswscale could not set up a conversion")
        weakref.finalize(self, _free_context, self._context).atexit = False
        matrix, is_full = _coefficients(colorspace), color_range == 2 or name.startswith("yuvj")
        _set_colours(self._context, matrix, is_full, matrix, True, 0, _UNIT, _UNIT)
        self._area = height * width
        self._sources, self._source_strides = _Pointers(), _Strides()
        self._targets, self._target_strides = _Pointers(), _Strides(width, width, width)

    def convert(self, frame: av.VideoFrame, out: NDArray[np.uint8]) -> None:
        """`out` must be contiguous, of shape (3, height, width)."""
        red = ctypes.addressof(ctypes.c_char.from_buffer(out.data))
        if out.shape != self.shape or out.itemsize != 1 or red % ALIGNMENT:
            raise ValueError(f"{out.dtype}{out.shape} at {red:#x} cannot take a picture of {self.shape}")
        one, two, three = frame.planes
        self._sources[:3] = [one.buffer_ptr, two.buffer_ptr, three.buffer_ptr]
        self._source_strides[:3] = [one.line_size, two.line_size, three.line_size]
        self._targets[:3] = [red + self._area, red + 2 * self._area, red]
        height = self.shape[1]
        rows = _scale(
            self._context, self._sources, self._source_strides, 0, height, self._targets, self._target_strides
        )
        if rows != height:
            raise ValueError(f"libswscale converted {rows} of {height} rows")
