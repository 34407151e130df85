"""A picture's YUV samples as tensors, the same whichever decoder made it."""

from typing import NamedTuple

import av
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from framefeed.gpu.device import Device
from framefeed.pixels.convert import Size, plane_view
from framefeed.pixels.kernel import FULL_RANGE

# The bits of each layout of 4:2:0, which is all that NVDEC is used for.
_PLANAR = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10, "yuv420p12le": 12}
# What PyAV can export from the device. Deep samples lie in the high bits. FFmpeg uses P016 for 12 bits.
_SURFACES = {"nv12": 8, "p010le": 10, "p016le": 12}


class YuvFormat(NamedTuple):
    size: Size
    bits: int
    colorspace: int
    full_range: bool


def is_on_device(frame: av.VideoFrame) -> bool:
    return frame.format.name == "cuda"


def layout_name(frame: av.VideoFrame) -> str:
    """FFmpeg's name for how the samples lie in memory, wherever that is."""
    surface = frame.sw_format if is_on_device(frame) else None
    return (surface or frame.format).name


def yuv_format(frame: av.VideoFrame) -> YuvFormat | None:
    """None unless `yuv_planes` can read the frame."""
    name, size = layout_name(frame), (frame.height, frame.width)
    bits = (_SURFACES if is_on_device(frame) else _PLANAR).get(name)
    # At an odd size, PyAV's export leaves out the last row or column of chroma.
    if not bits or size[0] % 2 or size[1] % 2:
        return None
    full_range = frame.color_range == FULL_RANGE or name.startswith("yuvj")
    return YuvFormat(size, bits, frame.colorspace, full_range)


def yuv_planes(frame: av.VideoFrame, bits: int, device: Device) -> list[torch.Tensor]:
    """Y, U and V on the device as uint8 or int16, independent of the frame. Call while `working`."""
    if not is_on_device(frame):
        if bits == 8:
            return device.upload([plane_view(plane) for plane in frame.planes])
        return device.upload([plane_view(plane, np.uint16).view(np.int16) for plane in frame.planes])
    # Given the plane itself, torch would pass a stream, which PyAV refuses.
    luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes)
    # Copies, so that FFmpeg's surfaces, which it never frees, do not pile up while a batch gathers.
    if bits == 8:
        luma, chroma = luma.clone(), chroma.clone()
    else:
        luma, chroma = ((plane.view(torch.int16) >> 16 - bits) & (1 << bits) - 1 for plane in (luma, chroma))
    return [luma, *chroma.unbind(2)]


def on_host(frame: av.VideoFrame, device: Device) -> av.VideoFrame:
    """The frame as the software decoder would have given it."""
    if not is_on_device(frame):
        return frame
    bits = _SURFACES[layout_name(frame)]
    with device.working():
        planes = [plane.cpu().numpy() for plane in yuv_planes(frame, bits, device)]
    copy = av.VideoFrame(frame.width, frame.height, "yuv420p" if bits == 8 else f"yuv420p{bits}le")
    copy.colorspace, copy.color_range, copy.pts = frame.colorspace, frame.color_range, frame.pts
    for plane, samples in zip(copy.planes, planes):
        plane_view(plane, np.uint8 if bits == 8 else np.uint16)[...] = samples
    return copy
