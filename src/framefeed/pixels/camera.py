"""`Camera`: which stored pictures a dataset reads, and the fixed changes that make them right."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from framefeed.arguments import one_of, whole_number
from framefeed.errors import BadTypeError, BadValueError
from framefeed.pixels.convert import PixelFormat
from framefeed.pixels.picture import Adjustment, Size


@dataclass(frozen=True)
class Camera:
    """A camera in a dataset's `cameras=`, with changes that every one of its pictures gets.

    The changes apply in the order of the arguments, to the picture as it is displayed, after any rotation
    tag. `image_size`, `letterbox` and `augment` come after them. A `Camera` is immutable, and pickles.

    Args:
        key: The camera's name in the stored data: a feature, a topic or a path inside an episode.
        channels: "rgb" or "bgr": the order in which the colours are stored, in place of the format's
            default. Items are always RGB. A depth camera takes none.
        flip: "vertical" turns the picture upside down, "horizontal" mirrors it, and "both" does both.
        crop: The part to keep, as (top, left, height, width) in pixels of the flipped picture.

    Raises:
        TypeError: `key` is not a string.
        ValueError: Another argument has none of these forms. A dataset also raises it if the crop
            reaches outside a picture.
    """

    key: str
    _: KW_ONLY
    channels: Literal["rgb", "bgr"] | None = None
    flip: Literal["vertical", "horizontal", "both"] | None = None
    crop: tuple[int, int, int, int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise BadTypeError(f"A Camera's key must be a camera's name, not {self.key!r:.200}.")
        one_of("channels", self.channels, None, "rgb", "bgr")
        one_of("flip", self.flip, None, "vertical", "horizontal", "both")
        if self.crop is not None:
            if not isinstance(self.crop, tuple | list) or len(self.crop) != 4:
                raise BadValueError(f"crop must be (top, left, height, width), not {self.crop!r:.200}.")
            names = ("The crop's top", "The crop's left", "The crop's height", "The crop's width")
            object.__setattr__(self, "crop", tuple(map(whole_number, names, self.crop, (0, 0, 1, 1))))


def with_camera(
    pixels: PixelFormat, camera: Camera, stored_size: Size, *, decoded_as: str = "rgb"
) -> tuple[PixelFormat, Size]:
    """`pixels` with the camera's changes, and the size of its pictures after them.

    An earlier `Camera`'s changes hold where this one's argument is None.

    `stored_size` is the size at which the pictures are displayed. `decoded_as` is the order in which the
    decoder takes the colours to be stored, such as "bgr" for a ROS image that is labelled bgr8.
    """
    if camera.channels and pixels.content == "depth":
        raise BadValueError(f"{camera!r} names a depth camera, which has no colours. Leave channels= out.")
    earlier = pixels.adjustment or Adjustment()
    adjustment = Adjustment(
        swap_red_blue=camera.channels != decoded_as if camera.channels else earlier.swap_red_blue,
        flip_rows=camera.flip != "horizontal" if camera.flip else earlier.flip_rows,
        flip_columns=camera.flip != "vertical" if camera.flip else earlier.flip_columns,
        crop=camera.crop or earlier.crop,
    )
    try:
        _, _, height, width = adjustment.box_in(stored_size)
    except BadValueError as error:
        raise error.within(f"Camera {camera.key!r}") from None
    return replace(pixels, adjustment=adjustment if any(adjustment) else None), (height, width)
