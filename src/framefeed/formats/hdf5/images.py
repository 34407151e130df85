"""A camera in one episode, as a stream: an array of pixels, or an array of image files."""

from collections.abc import Callable, Sequence
from functools import partial

from framefeed.codecs import jpeg, png
from framefeed.codecs.encodings import raw_config
from framefeed.codecs.images import image_shape
from framefeed.codecs.raw import STILL
from framefeed.codecs.slabs import PictureLayout, Tiles
from framefeed.codecs.stream import CodecConfig, Packets, Stream
from framefeed.engine.slabs import SlabStream
from framefeed.engine.stills import StillStream
from framefeed.formats.hdf5.arrays import GZIP, Array, ArrayReader
from framefeed.formats.hdf5.library import bad_file
from framefeed.storage.source import Buffer

# An axis that is no longer than this holds channels, or belongs to a matrix.
_MAX_CHANNELS = 4
# RoboMIND stores some rows as bare pixels among its image files, and its readers know them by their size.
_BARE_SIDES = ((480, 640), (720, 1280))
_FILTER_NAMES = {GZIP: "gzip", 4: "szip", 32000: "lzf"}


def _is_named_depth(array: Array) -> bool:
    return b"depth" in array.path.lower()


def picture_layout(array: Array, tile: tuple[int, ...] = ()) -> PictureLayout | None:
    """None unless its rows are pictures. Masks and other maps have the shape of depth, so its name tells."""
    shape, tile = array.shape[1:], tile or array.shape[1:]
    is_depth = _is_named_depth(array)
    if len(shape) == 2 and min(shape) > _MAX_CHANNELS:
        shape, tile = (*shape, 1), (*tile, 1)
    if len(shape) != 3 or array.is_variable or not all(shape):
        return None
    layout = PictureLayout(shape, tile, array.dtype, shape[0] <= _MAX_CHANNELS < shape[2])
    return layout if layout.is_picture and (is_depth or not layout.is_depth) else None


def picture_shape(array: Array) -> tuple[int, ...] | None:
    """For a camera: 1 for depth or else 3, and then the height and the width."""
    layout = picture_layout(array)
    return (1 if layout.is_depth else 3, *layout.planes_shape[1:]) if layout else array.image


def is_usual_camera(array: Array) -> bool:
    """Whether it is a camera though the user has not named it. Grey with no channel may be a mask."""
    return bool(picture_shape(array)) and (len(array.shape) != 3 or _is_named_depth(array))


def stored_orders(array: Array, is_swapped: bool | None) -> set[str]:
    """The orders in which a camera's rows may be taken to be stored. `is_swapped` is that of `ImageRows`."""
    if is_swapped is None or not array.image:
        return {"rgb"}
    may_have_bare_rows = array.is_variable and array.path.split(b"/")[-2] == b"rgb_images"
    return {"rgb", "bgr"} if may_have_bare_rows else {"bgr" if is_swapped else "rgb"}


def _bare_pixels(array: Array, data: Buffer) -> tuple[str, int, int] | None:
    """The encoding, height and width of a row of RoboMIND's that is no image file."""
    if not array.is_variable:
        return None
    group, is_deep = array.path.split(b"/")[-2], array.dtype == "<u2"
    forms = {b"rgb_images": ("rgb8", 3), b"depth_images": ("16uc1", 2) if is_deep else ("mono8", 1)}
    encoding, pixel_bytes = forms.get(group, ("", 0))
    for height, width in _BARE_SIDES:
        if len(data) == height * width * pixel_bytes > 0:
            is_jpeg = data[:3] == jpeg.MAGIC and data[-2:] == b"\xff\xd9"
            return None if is_jpeg or data[: len(png.MAGIC)] == png.MAGIC else (encoding, height, width)
    return None


def row_shape(array: Array, data: Buffer) -> tuple[int, int, int] | None:
    """As `picture_shape`, from a row's bytes. None if they are no picture."""
    if bare := _bare_pixels(array, data):
        return 1 if bare[0] == "16uc1" else 3, *bare[1:]
    return image_shape(data)


class _Camera(Stream):
    def _name(self, reader: ArrayReader, form: str) -> None:
        self.reader, self.name = reader, f"{reader.file.name}:{reader.path}"
        self.identity = f"{reader.file.identity}|{reader.array.path!r}|{form}"

    @property
    def file(self) -> str:
        return self.reader.file.name


class PixelRows(_Camera, SlabStream):
    def __init__(self, reader: ArrayReader) -> None:
        array, layout = reader.array, picture_layout(reader.array, reader.tile)
        assert layout
        if array.has_unknown_gaps:  # h5py would give black pictures.
            cause = f"{reader.path!r} has parts that were never written"
            raise bad_file(reader.file, cause, "missing_frames", "Leave the episode out.")
        names = (_FILTER_NAMES[each] for each in array.filters if each in _FILTER_NAMES)
        super().__init__(
            layout, array.shape[0], reader.slab_len, next(names, "filtered" if array.filters else "raw")
        )
        self._name(reader, "pixels")
        self.is_raw = not (array.filters or array.needs_h5py or reader.file.is_remote)

    def fetch_tiles(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Tiles]]:
        reads = self.reader.fetch_tiles(spans)
        return [partial(self._mapped, read) for read in reads] if self.reader.array.is_virtual else reads

    def _mapped(self, read: Callable[[], Tiles]) -> Tiles:
        """A virtual dataset gives its fill value wherever it maps nothing, or nothing that was written."""
        tiles, fill = read(), self.reader.array.fill or bytes(1)

        def checked(row: int) -> Sequence[Buffer]:
            (data,) = found = tiles(row)
            if data == fill * (len(data) // len(fill)):
                cause = f"{self.reader.path!r} is virtual, and has only its fill value in row {row}"
                remedy = "Leave the episode out. If the picture is truly blank, copy it to a plain array."
                raise bad_file(self.reader.file, cause, "missing_frames", remedy)
            return found

        return checked

    def read_tiles(self, frame_id: int) -> list[Buffer]:
        return [self.reader.file.read(*each) for each in self.reader.tile_ranges(frame_id)]


class ImageRows(_Camera, StillStream):
    """`is_swapped` says that OpenCV was given RGB to encode. None leaves every row as it is stored."""

    marks_frames = False  # No earlier release has cached them.

    def __init__(self, reader: ArrayReader, is_swapped: bool | None) -> None:
        self._name(reader, f"swapped {is_swapped}")
        self._config = CodecConfig(STILL, b"rgb8" if is_swapped else b"")
        # Bare pixels are in the order in which OpenCV decodes the image files beside them.
        self._bare_colour = "bgr8" if is_swapped is False else "rgb8"

    def __len__(self) -> int:
        return self.reader.array.shape[0]

    def fetch(self, spans: Sequence[tuple[int, int]]) -> list[Callable[[], Packets]]:
        reads = iter(self.reader.fetch_strings([first for first, stop in spans if first < stop]))
        return [partial(self._packets, next(reads) if first < stop else None) for first, stop in spans]

    def _packets(self, read: Callable[[], Buffer] | None) -> Packets:
        if read is None:
            return Packets(self._config, [])
        if bare := _bare_pixels(self.reader.array, data := read()):
            encoding, height, width = bare
            encoding = self._bare_colour if encoding == "rgb8" else encoding
            return Packets(raw_config(encoding, width, height, 0, big_endian=False), [data])
        return Packets(self._config, [data])
