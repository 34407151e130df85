"""A contact sheet: a row for each camera, and a column for each time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from framefeed.errors import BadValueError, printable
from framefeed.pixels.picture import MAX_PIXELS

PADDING_COLOUR = (255, 92, 72)
_PAPER, _INK, _FAINT_INK = (24, 26, 31), (236, 238, 242), (160, 166, 178)
_GAP, _LINE = 8, 22
# Sensors give 0 where they have no reading, and lerobot's depth video makes that 10 mm.
_NO_READING_MM = 10


class Tile(NamedTuple):
    image: Image.Image
    caption: str
    is_padding: bool


def tile(picture: NDArray[Any] | None, width: int, caption: str, is_padding: bool = False) -> Tile:
    """Depth is shaded from white to black between percentiles, so that a few outliers do not flatten it."""
    if picture is None:
        blank = Image.new("RGB", (width, width // 2), _PAPER)
        ImageDraw.Draw(blank).text((0, _GAP), "cannot be decoded", PADDING_COLOUR, ImageFont.load_default(13))
        return Tile(blank, caption, is_padding)
    if picture.ndim == 2:
        measured = picture > _NO_READING_MM
        near, far = map(int, np.percentile(picture[measured], (2, 98))) if measured.any() else (0, 0)
        shade = 1 - (picture.astype(np.float32) - near) / max(1, far - near)
        picture = (shade.clip(0, 1) * measured * 255).astype(np.uint8)
        caption += f"  {near}-{far} mm"
    scale = min(width / picture.shape[1], 2 * width / picture.shape[0])
    size = max(1, round(picture.shape[1] * scale)), max(1, round(picture.shape[0] * scale))
    return Tile(Image.fromarray(picture).convert("RGB").resize(size), caption, is_padding)


def check_sheet_size(tiles: int, width: int) -> None:
    if tiles * width * width > MAX_PIXELS:
        raise BadValueError(
            f"{tiles} pictures at --width {width} are past the limit of {MAX_PIXELS} pixels for a sheet. "
            "Show fewer, or smaller."
        )


def draw_sheet(
    titles: list[str], cameras: dict[str, list[Tile]], width: int, columns: int | None = None
) -> Image.Image:
    """After `columns` tiles, a camera goes on in another row."""
    columns = columns or max(map(len, cameras.values()))
    rows = [
        ("" if begin else camera, tiles[begin : begin + columns])
        for camera, tiles in cameras.items()
        for begin in range(0, len(tiles), columns)
    ]
    heights = [max(each.image.height for each in tiles) for _, tiles in rows]
    sheet_width = max(640, _GAP + columns * (width + _GAP))
    sheet_height = _GAP + _LINE * (len(titles) + len(rows)) + (_GAP + _LINE) * len(cameras) + sum(heights)
    sheet = Image.new("RGB", (sheet_width, sheet_height), _PAPER)
    draw = ImageDraw.Draw(sheet)
    large, small = ImageFont.load_default(15), ImageFont.load_default(13)

    def write(x: int, y: int, text: str, font: Any, colour: tuple[int, int, int], room: int) -> None:
        text = printable(text[:1000])
        while len(text) > 3 and draw.textlength(text, font) > room:
            text = text[: min(len(text) - 4, len(text) * 19 // 20)] + "..."
        draw.text((x, y), text, colour, font)

    for line, title in enumerate(titles):
        write(_GAP, _GAP + line * _LINE, title, large, _FAINT_INK if line else _INK, sheet_width - 2 * _GAP)
    top = _GAP + _LINE * len(titles)
    for (camera, tiles), height in zip(rows, heights):
        if camera:
            write(_GAP, top + _GAP, camera, large, _INK, sheet_width - 2 * _GAP)
            top += _GAP + _LINE
        for column, (image, caption, is_padding) in enumerate(tiles):
            left = _GAP + column * (width + _GAP)
            sheet.paste(image, (left, top))
            if is_padding:
                draw.rectangle(
                    (left, top, left + image.width - 1, top + image.height - 1), None, PADDING_COLOUR, 3
                )
                draw.rectangle((left, top, left + 62, top + 19), PADDING_COLOUR)
                write(left + 6, top + 2, "padding", small, _PAPER, width)
            write(left, top + height + 3, caption, small, _FAINT_INK, width)
        top += height + _LINE
    return sheet
