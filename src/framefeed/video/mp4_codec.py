"""An MP4 sample description as a codec configuration."""

from framefeed.codecs.stream import CodecConfig
from framefeed.video.boxes import Box
from framefeed.video.track import ContainerError

_CODEC_OF_ENTRY = {
    kind: codec
    for codec, kinds in {
        "h264": [b"avc1", b"avc3"],
        "hevc": [b"hvc1", b"hev1", b"dvh1", b"dvhe"],
        "av1": [b"av01"],
        "vp8": [b"vp08"],
        "vp9": [b"vp09"],
        "mpeg4": [b"mp4v", b"XVID", b"DIVX", b"FMP4"],
        "mjpeg": [b"jpeg", b"mjpa", b"MJPG"],
        "ffv1": [b"FFV1"],
        "png": [b"png "],
    }.items()
    for kind in kinds
}
_CODEC_OF_OBJECT_TYPE = {
    0x20: "mpeg4",
    0x21: "h264",
    0x23: "hevc",
    0x6C: "mjpeg",
    0x6D: "png",
} | dict.fromkeys(range(0x60, 0x66), "mpeg2video")
_VISUAL_FIELDS_SIZE = 78
_LIMITED, _FULL = 1, 2


def picture_size(entry: Box) -> tuple[int, ...]:
    """Width and height."""
    return entry.fields("HH", 24)


def codec_config(entry: Box) -> CodecConfig:
    if entry.kind not in _CODEC_OF_ENTRY:
        raise ContainerError(f"its codec {entry.kind!r} is not supported", "unsupported")
    codec = _CODEC_OF_ENTRY[entry.kind]
    boxes = entry.by_kind(_VISUAL_FIELDS_SIZE)
    extradata = next((bytes(boxes[k].body) for k in (b"avcC", b"hvcC", b"av1C", b"glbl") if k in boxes), b"")
    if b"esds" in boxes:
        codec, extradata = _elementary_stream(boxes[b"esds"])
    colorspace, color_range = 2, 0
    if (colr := boxes.get(b"colr")) and (style := colr.fields("4s")[0]) in (b"nclx", b"nclc"):
        (colorspace,) = colr.fields("H", 8)
        if style == b"nclx":
            color_range = _FULL if colr.fields("B", 10)[0] & 0x80 else _LIMITED
    width, height = picture_size(entry)
    return CodecConfig(codec, extradata, width, height, colorspace if colorspace <= 14 else 2, color_range)


def _descriptor(esds: Box, position: int) -> tuple[int, int, int]:
    """An MPEG-4 descriptor's tag, and the start and length of its content."""
    (tag,) = esds.fields("B", position)
    length = 0
    for _ in range(4):
        position += 1
        (byte,) = esds.fields("B", position)
        length = length << 7 | byte & 0x7F
        if byte < 0x80:
            break
    return tag, position + 1, length


def _elementary_stream(esds: Box) -> tuple[str, bytes]:
    _, position, _ = _descriptor(esds, 4)
    (flags,) = esds.fields("B", position + 2)
    position += 3 + 2 * bool(flags & 0x80)
    if flags & 0x40:
        position += 1 + esds.fields("B", position)[0]
    _, position, length = _descriptor(esds, position + 2 * bool(flags & 0x20))
    (object_type,) = esds.fields("B", position)
    if object_type not in _CODEC_OF_OBJECT_TYPE:
        raise ContainerError(f"its MPEG-4 object type {object_type:#x} is not supported", "unsupported")
    extradata = b""
    if length > 13:
        tag, begin, length = _descriptor(esds, position + 13)
        if tag == 5:
            extradata = bytes(esds.body[begin : begin + length])
    return _CODEC_OF_OBJECT_TYPE[object_type], extradata
