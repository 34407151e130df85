"""`Preprocessor`: what a dataset does to its pictures in evaluation, for a robot's live pictures."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from framefeed.codecs.encodings import picture_of
from framefeed.errors import BadTypeError, BadValueError, MissingFileError, StorageError, errors_within
from framefeed.pixels import kernel
from framefeed.pixels.augment import centre_crop, settings_of
from framefeed.pixels.augmented import AugmentedOutput
from framefeed.pixels.camera import Camera
from framefeed.pixels.convert import PixelFormat, Size, checked_size, unit_floats
from framefeed.pixels.draws import Draws
from framefeed.pixels.output import ArrayOutput, BufferPool
from framefeed.pixels.picture import MAX_PIXELS, UPRIGHT, Adjustment, Picture
from framefeed.samples.camera import CameraSpec, LiveDepth
from framefeed.samples.samples import Samples

VERSION = 1
MAX_FILE_BYTES = 1 << 24
_FLIPS: dict[tuple[bool, bool], Any] = {
    (True, False): "vertical",
    (False, True): "horizontal",
    (True, True): "both",
}
_Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_PIXELS)]
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
_Ratio = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]


class CameraSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One camera of one source, as the file has it. The changes apply in the order of the fields."""

    camera: str
    dataset_index: int | None
    stored_sizes: Annotated[tuple[tuple[_Side, _Side], ...], msgspec.Meta(min_length=1)]
    """The sizes of the dataset's own pictures, with the usual one first."""
    stored_as: Literal["video", "images", "raw", "raw_swapped"]
    """It says which library resizes. FFmpeg's last bit also depends on whether red and blue are swapped."""
    flip: Literal["vertical", "horizontal", "both"] | None
    crop: tuple[int, int, int, int] | None
    evaluation_crop: tuple[_Share, _Ratio] | None
    """The `crop_scale` and `crop_ratio` of the centre crop, if the camera has an `Augment`."""
    image_size: tuple[_Side, _Side] | None
    letterbox: bool | Literal["top_left"]
    channels_last: bool
    dtype: Literal["uint8", "float32"]
    depth: LiveDepth | None

    @classmethod
    def of(cls, key: str, dataset_index: int | None, spec: CameraSpec) -> Self:
        pixels, adjustment = spec.pixels, spec.pixels.adjustment or Adjustment()
        crop = settings_of(pixels.augment.for_evaluation())[0].crop if pixels.augment else None
        depth_values: Any = pixels.to_float
        raw: Any = "raw_swapped" if adjustment.swap_red_blue else "raw"
        return cls(
            camera=key,
            dataset_index=dataset_index,
            stored_sizes=spec.uncropped_sizes or (spec.stored_size, *sorted(spec.other_sizes)),
            stored_as="video" if spec.is_video else raw if spec.is_raw and not spec.is_depth else "images",
            flip=_FLIPS.get((adjustment.flip_rows, adjustment.flip_columns)),
            crop=adjustment.crop,
            evaluation_crop=crop and (crop.scale[0], crop.ratio[0]),
            image_size=pixels.size,
            letterbox="top_left" if pixels.letterbox == "top_left" else bool(pixels.letterbox),
            channels_last=pixels.channels_last,
            dtype="float32" if pixels.to_float else "uint8",
            depth=depth_values.for_live() if spec.is_depth else None,
        )

    @property
    def has_centre_crop(self) -> bool:
        return self.evaluation_crop not in (None, (1, 1))

    @property
    def changes_geometry(self) -> bool:
        return bool(self.flip or self.crop or self.has_centre_crop or self.image_size)

    @property
    def result(self) -> tuple[Any, ...]:
        """Two sources that agree in this give a picture alike, but for the last level or so."""
        crop = self.evaluation_crop if self.has_centre_crop else None
        return self.flip, self.crop, crop, self.image_size, self.letterbox, self.depth


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    cameras: list[CameraSettings]


class Preprocessor:
    """Makes a live picture into that of a dataset's item in evaluation. `dataset.preprocessor()` gives one.

    It applies a `Camera`'s flip and crop, the centre crop of `Augment.for_evaluation()`, `image_size`,
    `letterbox`, `channels_last`, `return_uint8` and the depth unit. The result equals the item's to the byte
    where the dataset stores images or arrays. With video it differs by a level or two on average, and more
    at 10 bits. It needs no torch and reads no dataset. It is thread-safe and pickles, and the caller owns
    what it returns.

    Attributes:
        cameras: The cameras' keys, as the dataset's items have them.
    """

    def __init__(self, settings: Iterable[CameraSettings]) -> None:
        self._settings = list(settings)
        self._outputs = [(each, _output(each)) for each in self._settings]
        self._lock = threading.Lock()
        self.cameras = list(dict.fromkeys(each.camera for each in self._settings))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._settings,)

    def __repr__(self) -> str:
        return f"Preprocessor({self.cameras})"

    def __call__(self, picture: Any, camera: str, *, dataset_index: int | None = None) -> NDArray[Any]:
        """One picture, as an item of the dataset would have it.

        Args:
            picture: uint8 RGB of shape (height, width, 3), the way up that a player shows the stored
                pictures, and so before any `Camera`'s flip. Channels are never swapped. Depth has the shape
                (height, width) or (height, width, 1), in the values that were recorded: usually whole
                millimetres, or metres as floats.
            camera: The camera's key in the items.
            dataset_index: Which source of a mixture the robot is like. It is needed only where the sources
                treat such a picture differently.

        Returns:
            A NumPy array with the shape and type of one frame in an item.

        Raises:
            BadTypeError: The picture has another shape or type.
            BadValueError: There is no such camera, or sources disagree. Or the picture's size does not suit a
                crop in pixels, or shows that the picture has been prepared already.
        """
        pixels = np.asarray(picture)
        candidates = [each for each in self._outputs if each[0].camera == camera]
        if not candidates:
            raise BadValueError(f"There is no camera {camera!r:.200}. Choose from {self.cameras}.")
        with errors_within(f"Camera {camera!r}", camera=camera):
            _check_picture(pixels, is_depth=candidates[0][0].depth is not None)
            settings, output = _chosen(candidates, (pixels.shape[0], pixels.shape[1]), dataset_index)
            with self._lock:
                output.put(_as_decoded(pixels, settings), UPRIGHT, [0])
                frame: NDArray[Any] = output.take(0)[0]
        return frame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a small JSON file, which has a version.

        Args:
            path: The file to write. One that exists is replaced.
        """
        text = msgspec.json.format(msgspec.json.encode(as_config(self._settings)))
        try:
            with open(os.path.expanduser(path), "wb") as file:
                file.write(text + b"\n")
        except OSError as error:
            raise StorageError(
                f"{path} cannot be written: {error.strerror}.", remedy="Choose another."
            ) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote.

        Args:
            path: The JSON file.

        Raises:
            StorageError: The file cannot be read.
            BadValueError: It is not a preprocessor's file, or it is of a later version.
        """
        name, remedy = os.path.expanduser(path), "Write it with dataset.preprocessor().save(path)."
        try:
            with open(name, "rb") as file:
                data = file.read(MAX_FILE_BYTES)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            raised, kind = (MissingFileError, "missing_file") if is_missing else (StorageError, "unreadable")
            raise raised(
                f"{name} cannot be read: {error.strerror}.", kind=kind, file=name, remedy=remedy
            ) from None
        with errors_within(name, kind="bad_metadata", file=name, remedy=remedy):
            try:
                return cls(from_config(msgspec.json.decode(data.decode("utf-8-sig"))))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise BadValueError(f"it is not JSON ({error}).") from None


def evaluation_settings(samples: Samples) -> list[CameraSettings]:
    by_source = samples.cameras_by_source()
    return [CameraSettings.of(key, number, spec) for number, each in by_source for key, spec in each.items()]


def as_config(settings: Sequence[CameraSettings]) -> Any:
    """The content of the file, in JSON's own types."""
    return msgspec.to_builtins(_File(VERSION, list(settings)))


def from_config(config: Any) -> list[CameraSettings]:
    if isinstance(config, dict) and config.get("version", VERSION) != VERSION:
        cause = f"its version is {config['version']!r:.80}, not {VERSION}."
        raise BadValueError(cause, remedy="Look for a newer framefeed.")
    try:
        return msgspec.convert(config, _File).cameras
    except msgspec.ValidationError as error:
        raise BadValueError(f"it does not describe a Preprocessor: {error}.") from None


def _output(settings: CameraSettings) -> ArrayOutput:
    """An output like that of the dataset in evaluation, for one picture at a time."""
    to_float: Callable[..., object] | None = settings.depth or (
        unit_floats if settings.dtype == "float32" else None
    )
    usual, *others = settings.stored_sizes
    spec = CameraSpec(PixelFormat("depth" if settings.depth else "rgb", to_float=to_float), usual)
    spec = replace(spec, other_sizes=frozenset(others))
    channels: Any = "bgr" if settings.stored_as == "raw_swapped" else None
    spec = spec.adjusted(Camera(settings.camera, channels=channels, flip=settings.flip, crop=settings.crop))
    augment = centre_crop(*settings.evaluation_crop) if settings.evaluation_crop else None
    size = checked_size(settings.image_size)
    pixels = spec.shaped(size, settings.letterbox, augment, settings.channels_last).pixels
    if size and settings.stored_as == "video" and not (augment or settings.depth or kernel.why_missing):
        # FFmpeg resized those as YUV, which no resize of RGB repeats exactly. The kernel's is the quickest.
        pixels = replace(pixels, augment=centre_crop(1, 1))
    if pixels.augment is None:
        return ArrayOutput(pixels, 1, BufferPool())
    return AugmentedOutput(pixels, 1, BufferPool(), Draws(pixels.augment, "", np.zeros(1, np.uint64), 1))


def _check_picture(picture: NDArray[Any], *, is_depth: bool) -> None:
    shape, dtype = picture.shape, picture.dtype
    if is_depth:
        fits = len(shape) >= 2 and shape[2:] in ((), (1,)) and dtype.kind in "uif" and dtype.itemsize > 1
        wanted = "depth of 16 bits or more, with the shape (height, width)"
    else:
        fits = shape[2:] == (3,) and dtype == np.uint8
        wanted = "uint8 RGB with the shape (height, width, 3)"
    if not (fits and 0 < shape[0] * shape[1] <= MAX_PIXELS):
        raise BadTypeError(f"the picture must be {wanted}, not {dtype} with the shape {shape}.")


def _as_decoded(picture: NDArray[Any], settings: CameraSettings) -> Picture:
    """The picture in the form that the dataset's decoder would give it."""
    if settings.stored_as in ("video", "images"):
        return np.atleast_3d(picture).transpose(2, 0, 1)
    height, width, _ = picture.shape
    stored = picture[..., ::-1] if settings.stored_as == "raw_swapped" else picture
    return picture_of("rgb24", width, height, stored.reshape(height, -1))


def _chosen(
    candidates: list[tuple[CameraSettings, ArrayOutput]], size: Size, dataset_index: int | None
) -> tuple[CameraSettings, ArrayOutput]:
    """The source whose treatment a picture of this size gets."""
    sources = sorted({each.dataset_index for each, _ in candidates if each.dataset_index is not None})
    if dataset_index is not None:
        if dataset_index not in sources:
            having = f"Of the sources, {sources} have it." if sources else "Its dataset is not a mixture."
            raise BadValueError(f"there is no dataset_index {dataset_index!r:.80}. {having}")
        candidates = [each for each in candidates if each[0].dataset_index == dataset_index]
    if len({each.result for each, _ in candidates}) > 1:
        remedy = f"Say which the robot is like, with a dataset_index from {sources}."
        if dataset_index is not None or len(sources) == 1:
            remedy = "They are in a mixture within this one. Take the preprocessor of one of its sources."
        raise BadValueError("the mixture's sources treat its pictures differently.", remedy=remedy)
    if of_size := [each for each in candidates if size in each[0].stored_sizes]:
        return of_size[0]
    settings = candidates[0][0]
    # A dataset resizes pictures of any size, and so does this. But a second crop or flip would go unseen.
    if settings.crop or (size == settings.image_size and (settings.flip or settings.has_centre_crop)):
        raise BadValueError(
            f"the picture's height and width are {size}, but those in the dataset are "
            f"{settings.stored_sizes[0]}, and it is still to be cropped or flipped.",
            remedy="Give the camera's own picture, at the size that was recorded.",
        )
    return candidates[0]
