"""`Dataset`: the samples of any format, as items and as batches."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray, check_unmasked, checked_indices, of_kind, one_of, whole_number
from framefeed.counters import Counters
from framefeed.dataset.adding import with_added
from framefeed.dataset.epoch import MAX_EPOCH, Epoch
from framefeed.dataset.from_episodes import describe_episodes
from framefeed.dataset.options import ImageTransforms, Options
from framefeed.dataset.subclasses import Item, SelectionDriver, SubclassDriver, marking_getitem, running
from framefeed.dataset.whole import whole_column, whole_episode
from framefeed.errors import BadTypeError, BadValueError, counted, warn_of
from framefeed.loader.driver import NO_TRANSFORMS, BatchDriver, Transforms
from framefeed.loader.loader import Loader, start_from_dataset
from framefeed.samples.indices import BatchIndices
from framefeed.samples.mapping import ColumnMapping, UserFunction
from framefeed.samples.meta import DatasetMetadata, Stats
from framefeed.samples.population import Population
from framefeed.samples.source import Description
from framefeed.samples.spans import Spans
from framefeed.samples.stats import derived_meta, sample_stats, source_stats
from framefeed.samples.windows import Steps
from framefeed.storage.options import Credentials

if TYPE_CHECKING:
    from framefeed.samples.preprocessor import Preprocessor

_LISTED_AT_ONCE = 1 << 16


class Dataset:
    """A map-style dataset of samples: a dict for each row of each episode, read a whole batch at a time.

    `open_dataset`, `Dataset.from_episodes` and the class of each format make one, and all take the options
    below. It is thread-safe, survives a fork, and pickles. The caller owns every array that it returns, and
    nothing is ever written into the dataset's files.

    Args:
        cameras: The cameras to read, or a dict from new name to camera. Each is a stored name or a `Camera`.
            The others are not touched. Every other option goes by the new names.
        delta_timestamps: Windows, as a dict from key to offsets in seconds. Each such key gains a time axis,
            and `<key>_is_pad` marks the steps that lie outside the episode and repeat its edge.
        delta_steps: Windows in rows, whatever the fps, such as `{"action": range(50)}`. For offsets that
            vary by sample, give a function of `frame_index`, `length` (the episode's) and `random`, each of
            shape (batch,), that returns whole numbers of shape (batch, steps). `random` is in [0, 1), and is
            fixed by the seed, the epoch and the sample. Keys with the same function get the same offsets, and
            items gain them as `<key>_steps`.
        columns: The columns to read. The others are not read, but the indexes and the task stay. A column of
            `meta.episodes`, such as "success", gives each row its episode's value.
        image_size: (height, width) for all cameras, or a dict by camera.
        letterbox: Keep the aspect ratio within `image_size`, and pad with zeros: all round, or "top_left".
        augment: An `Augment` for all colour cameras, or a dict by camera.
        image_transforms: A function to call on each colour camera's whole window, after `augment`, or a
            dict of them by camera.
        channels_last: Give pictures the shape (height, width, channels), not (channels, height, width).
        return_uint8: Give colour pictures as uint8, not as float32 from 0 to 1.
        depth_output_unit: "mm" or "m".
        cache: How much of the decoded frames to keep: bytes, a size such as "8GiB", or "auto".
        cache_dir: Keep them in this folder, between runs, and not in memory.
        storage_options: Settings and credentials for remote storage.
        decode_parallelism: The most decodes at once. The default is this process's share of the cores.
        array_type: "torch", or "numpy", which needs no torch.
        device: "cpu", or a CUDA device on which to put the tensors.
        hardware_decode: With a CUDA device, whether NVDEC decodes: "auto", "require" or "off".

    Attributes:
        meta: Its `DatasetMetadata`.
        features: `meta.features`.
        fps: `meta.fps`.
    """

    meta: DatasetMetadata
    image_transforms: ImageTransforms
    _concatenate: ClassVar[Callable[["Dataset", Any], Any]]
    """What `+` does. Mixtures are built on this class, so their module supplies it."""

    def __init__(self, description: Description, options: Options, driver: BatchDriver | None = None) -> None:
        """A mixture brings its own `driver`, since it has applied the options to each of its sources."""
        self._driver = driver = driver or _new_driver(description, options)
        self._epoch = Epoch()
        self.meta = meta = driver.description.meta
        self.features, self.fps = meta.features, meta.fps
        self.delta_timestamps, self.depth_output_unit = options.delta_timestamps, options.depth_output_unit
        steps = driver.samples.steps  # The offsets that were given may have been iterators.
        self.delta_steps = options.delta_steps and {
            key: steps[key].tolist() if key in steps and not callable(each) else each
            for key, each in options.delta_steps.items()
        }
        self.set_image_transforms(options.image_transforms)

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Mapping[str, Any]], fps: float | None = None, **options: Any
    ) -> Self:
        """A dataset of any videos, image files and arrays. Row n of an episode has frame n of each camera.

        Files are opened on first use, but for the first episode's. Arrays are not copied where that can be
        avoided, so do not change them afterwards.

        Args:
            episodes: A dict for each episode, all with the same keys. A camera is a video (a path, a URL or
                a `ByteSpan`), a list of image files (those, or bytes), or an array of shape (frames, height,
                width, 3) of uint8. Depth in millimetres is 16-bit image files, or (frames, height, width, 1)
                of uint16. A camera's storage may differ by episode. Any other array of numbers is a column,
                and may be mapped from a file. "task" is a sentence. A column and the task have a value for
                each row, or one for the whole episode.
            fps: Rows a second. The default is the rate of the first episode's first video, if it has one.
            **options: The options of every `Dataset`.

        Raises:
            ValueError: Lengths or sizes disagree. The error names the episode and the key. For a video or
                image files it comes when they are first read.
        """
        return cls(describe_episodes(episodes, fps, given := Options.of(options)), given)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (method := cls.__getitem__) is not Dataset.__getitem__:
            cls.__getitem__ = wraps(method)(marking_getitem(method))  # type: ignore[method-assign]

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _epoch=self._epoch.copied())
        return copied

    def __repr__(self) -> str:
        counts = f"{counted(self.num_episodes, 'episode')}, {counted(len(self), 'sample')}"
        return f"{type(self).__name__}({self._driver.name!r}, {counts})"

    def __len__(self) -> int:
        """The number of samples in an epoch."""
        return len(self._driver.population)

    def __getitem__(self, index: Any) -> Any:
        """One item, or a list of items for a slice."""
        is_plain = (running.ready and running.ready.dataset is self) or not self._overrides("__getitems__")
        read = partial(self._stored_items, is_batch=False) if is_plain else self.__getitems__
        if isinstance(index, slice):
            return read(range(*index.indices(len(self))))
        try:
            index = operator.index(index)
        except TypeError:
            name = self._driver.name
            raise BadTypeError(f"{name}: a sample number must be an integer, not {index!r}.") from None
        return read([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """The items with these numbers, read as one batch. torch's DataLoader calls this.

        Until `set_epoch` is called, draws and a mixture's samples move on from one pass to the next.
        """
        if (
            running.in_getitem is self
            or self._overrides("__getitems__")
            or not self._overrides("__getitem__")
        ):
            return self._stored_items(indices)
        return self._read(
            self.batch_driver(), checked_indices(indices, len(self), self._driver.name, "sample")
        )

    def __add__(self, other: Any) -> Any:
        """A `Mixture` with the samples of this dataset, and then the other's."""
        return Dataset._concatenate(self, other)

    def __radd__(self, other: Any) -> Any:
        """This dataset after the 0 with which `sum` begins."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @property
    def num_frames(self) -> int:
        """The number of samples, under lerobot's name."""
        return len(self)

    @property
    def num_episodes(self) -> int:
        """The number of episodes."""
        return self.meta.total_episodes

    @property
    def counters(self) -> Counters:
        """The work done for this dataset so far, in its loaders' helpers and workers too."""
        return self._driver.engine.counters

    @property
    def decode_routes(self) -> Mapping[str, str]:
        """On a GPU, the route that each stream read so far took, and why."""
        return self._driver.engine.decode_routes

    def to_dataloader(self, batch_size: int = 1, shuffle: bool | str = False, **options: Any) -> Loader:
        """An iterable of collated batches, which are decoded ahead in helper processes.

        Args:
            batch_size: The samples in a batch, on each rank.
            shuffle: False, True, or "blocks", which decodes less and mixes less.
            **options: The other arguments of `Loader`, which include those of torch's DataLoader.
        """
        loader = Loader(self, batch_size, shuffle, **options)
        start_from_dataset(loader, self._epoch.chosen, self._epoch.finished_passes)
        return loader

    def select(self, indices: Iterable[int] | slice) -> "Dataset":
        """A dataset of some of these samples. It shares this one's files, cache and counters.

        Its windows still see their whole episodes, and its `meta` still describes the whole. It has its own
        `image_transforms` and epoch from here on.

        Args:
            indices: Sample numbers, in the order wanted; a slice; or a boolean for each sample.
        """
        name, population = self._driver.name, self._driver.population
        numbers = _chosen(indices, len(self), name)
        if any(count not in (0, part.size) for part, count in zip(population.parts, population.counts)):
            warn_of(
                f"{name} draws from its sources by weight, and select keeps to the first epoch's draw. "
                "That may lack rows, and have others under several numbers. To split or filter, select "
                "from the sources, and mix those."
            )
        return self._selected(numbers)

    def with_columns(
        self,
        columns: Mapping[str, Any],
        *,
        delta_steps: Steps | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    ) -> Self:
        """A dataset with more columns, such as advantages, subtask labels or latents.

        It shares this one's files and cache. Add columns before `select` and before mixing. Their types are
        kept, and a mapped file is never copied.

        Args:
            columns: By key, a value for every row: an array, the path of a .npy file, or a list. Or a list
                with an entry for each episode, which is any of those, or one value for all of its rows.
                Values are numbers or text. Rows and episodes come in the dataset's own order, as in
                `column("episode_index")`, whatever the order of `episodes=` was.
            delta_steps: Windows for the new columns, in rows.
            delta_timestamps: The same, in seconds.
        """
        driver, functions = with_added(self._driver, columns, delta_steps, delta_timestamps)
        dataset = self._with(driver, driver.description.meta)
        return dataset._mapped(functions) if functions else dataset

    def map_columns(self, function: Callable[[dict[str, Any]], Mapping[str, Any]]) -> Self:
        """A dataset whose columns go through a function, as for relative actions.

        `meta.features` and the statistics describe the result. To find that out, the function is tried here
        on a few samples, some with made-up values. It then runs once a batch, in the process that takes the
        batch. In a mixture, each source's runs on its own samples, before they are renamed and padded.

        Args:
            function: It takes a batch's columns, after windows, as a dict of NumPy arrays with a row for each
                sample, and returns such a dict. Text, like the task, is in lists. It sees no pictures. It may
                change its input, and must give the same keys, shapes and types every time.
        """
        if not callable(function):
            raise BadTypeError(f"map_columns takes a function, not {function!r:.80}.")
        mapping = self._driver.samples.mapping
        return self._mapped([*(mapping.functions if mapping else ()), UserFunction(function)])

    def column(self, key: str) -> NDArray[Any]:
        """One NumPy array with a row for each sample, and no window. No picture is read.

        Args:
            key: A column of the items. Text comes as an array of objects.

        Raises:
            ValueError: This is a mixture with weights, whose samples change with the epoch.
        """
        of_kind("key", key, str, "the name of one column")
        return whole_column(self._driver, key, self._indices(np.empty(0, np.int64)))

    def episode(self, index: int) -> dict[str, Any]:
        """Every row of an episode as one item, with no windows, and with one draw of `augment` for all.

        Each value has a row or a frame for each of the episode's rows, but `task` is that of the first.

        Args:
            index: Its `episode_index`. In a mixture, it counts through the episodes of all sources.
        """
        return whole_episode(
            self._stored_driver(),
            whole_number("index", index, 0),
            self._next_indices(np.empty(0, np.int64), False),
        )

    def compute_stats(self, per_step: bool = False) -> Stats:
        """Statistics of the columns over this dataset's samples, like `meta.stats`. No picture is read.

        A column that was mapped or added is pooled over its window, without the padding.

        Args:
            per_step: Keep the time axis of each window, with a `count` for each step.
        """
        one_of("per_step", per_step, False, True)
        if self._changes_items:
            warn_of(
                f"{self._driver.name}: compute_stats reads the stored rows, and does not see what your "
                "subclass changes in its items. Compute the statistics of those keys from the items."
            )
        return self._sample_stats(bool(per_step))

    def preprocessor(self) -> "Preprocessor":
        """What makes a robot's live pictures into those of this dataset's items in evaluation.

        An `Augment` counts as its `for_evaluation()`, so a training set's is its evaluation set's.

        Raises:
            BadValueError: The dataset has `image_transforms`, which a `Preprocessor` cannot hold.
        """
        from framefeed.samples.preprocessor import Preprocessor, evaluation_settings  # It needs msgspec.

        driver = self.batch_driver()
        if driver.transforms.cameras:
            raise BadValueError(
                f"{driver.name} has image_transforms, which a Preprocessor cannot hold or save.",
                remedy="Take that of the dataset without them, and apply after it any that evaluation needs.",
            )
        if self._changes_items:
            warn_of(f"{driver.name}: the preprocessor does not do what your subclass does to its pictures.")
        return Preprocessor(evaluation_settings(driver.samples))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of `augment`, of varying offsets and of a mixture's samples.

        It holds for items, for torch's DataLoader, and as the first epoch of loaders that are made from now
        on. Until the first call, each pass of torch's DataLoader is the next epoch by itself.

        Args:
            epoch: A whole number from 0. It reaches torch's persistent workers too.
        """
        if (number := whole_number("epoch", epoch, 0)) > MAX_EPOCH:
            raise BadValueError(f"epoch must be at most {MAX_EPOCH}, not {number}.")
        self._epoch.set(number)

    def set_image_transforms(self, image_transforms: ImageTransforms) -> None:
        """Set what is called on each colour camera's whole window.

        Args:
            image_transforms: One function, a dict of them by camera, or None.
        """
        colour = self._colour_cameras()
        for key, transform in _transforms_by_camera(image_transforms, [None]).items():
            of_kind("image_transforms", transform, Callable, "callable, or a dict of callables by camera")
            if key is not None and key not in colour:
                cause = f"image_transforms names {key!r}, but the colour cameras are {colour}."
                raise BadValueError(f"{self._driver.name}: {cause}")
        self.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        """Remove `image_transforms`."""
        self.set_image_transforms(None)

    def batch_driver(self) -> BatchDriver:
        """What framefeed's loader and tools read this dataset through. Its result is not a public API."""
        driver = self._stored_driver()
        if not self._changes_items:
            return driver
        return SubclassDriver.around(driver, dataset=self, has_getitems=self._overrides("__getitems__"))

    def _stored_driver(self) -> BatchDriver:
        """The driver of the items as they are before a subclass changes them."""
        transforms = self._transforms()
        return replace(self._driver, transforms=transforms) if transforms.cameras else self._driver

    def _stored_items(self, indices: Iterable[int], is_batch: bool = True) -> list[Item]:
        numbers = checked_indices(indices, len(self._driver.population), self._driver.name, "sample")
        if (ready := running.ready) and ready.dataset is self:
            return ready.take(numbers)
        return self._read(self._stored_driver(), numbers, is_batch)

    def _read(self, driver: BatchDriver, numbers: IntArray, is_batch: bool = True) -> list[Item]:
        if not len(numbers):
            return []
        items: list[Item] = driver.read(self._next_indices(numbers, is_batch), collate=False).batch
        return items

    def _indices(self, numbers: IntArray) -> BatchIndices:
        return self._epoch.fixed_indices(numbers)

    def _next_indices(self, numbers: IntArray, is_batch: bool) -> BatchIndices:
        """The same, in the epoch that is due where the program has chosen none."""
        has_draws = self._driver.samples.has_draws
        if not has_draws and self._driver.population.is_fixed:
            return self._indices(numbers)
        return self._epoch.indices(numbers, len(self), has_draws, is_batch)

    def _colour_cameras(self) -> list[str]:
        return [key for key, camera in self._driver.samples.cameras.items() if not camera.is_depth]

    def _transforms(self) -> Transforms:
        if self.image_transforms is None:
            return NO_TRANSFORMS
        colour = self._colour_cameras()
        by_key = _transforms_by_camera(self.image_transforms, colour)
        return Transforms([{key: (by_key[key],) for key in colour if by_key.get(key) is not None}])

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Dataset, method)

    @property
    def _changes_items(self) -> bool:
        return self._overrides("__getitem__") or self._overrides("__getitems__")

    def _selected(self, numbers: Spans) -> "Dataset":
        if self._changes_items or self._overrides("__len__"):
            return _SubclassSelection(copy.copy(self), numbers)
        return self._over(self._driver.population.select(numbers))

    def _over(self, population: Population) -> Self:
        part = copy.copy(self)
        part._driver = replace(self._driver, population=population)
        return part

    def _with(self, driver: BatchDriver, meta: DatasetMetadata) -> Self:
        derived = copy.copy(self)
        derived._driver, derived.meta, derived.features = driver, meta, meta.features
        return derived

    def _mapped(self, functions: Sequence[UserFunction]) -> Self:
        driver, stored = self._driver, self._driver.description.meta
        before = driver.samples.mapping.before if driver.samples.mapping else None
        trial = stored.features, driver.population.first_rows()
        samples = driver.samples.mapped(ColumnMapping(driver.name, tuple(functions), before, trial))
        return self._with(replace(driver, samples=samples), derived_meta(stored, samples))

    def _sample_stats(self, per_step: bool) -> Stats:
        return sample_stats(self._driver.samples, self._driver.population.layout(), per_step)


class _SubclassSelection(Dataset):
    """Some samples of a user's subclass, which is asked for them by its own sample numbers."""

    _changes_items = True

    def __init__(self, whole: Dataset, numbers: Spans) -> None:
        self._whole, self._numbers, self._epoch = whole, numbers, whole._epoch.copied()
        population = whole._driver.population
        own = population.select(Spans.of(numbers.values() % len(population)))
        self._driver, self.image_transforms = replace(whole._driver, population=own), whole.image_transforms

    def __getattr__(self, name: str) -> Any:
        if name not in ("meta", "features", "fps", "root", "repo_id", "delta_timestamps"):
            raise AttributeError(f"A selection from a subclass has no {name!r}. Ask the whole dataset.")
        return getattr(self._whole, name)

    def __copy__(self) -> Self:
        copied = super().__copy__()
        copied._whole = copy.copy(self._whole)
        return copied

    def __repr__(self) -> str:
        return f"{counted(len(self), 'sample')} of {self._whole!r}"

    def set_image_transforms(self, image_transforms: ImageTransforms) -> None:
        self._whole.set_image_transforms(image_transforms)
        self.image_transforms = image_transforms

    def compute_stats(self, per_step: bool = False) -> Stats:
        return self._whole._over(self._driver.population).compute_stats(per_step)

    def episode(self, index: int) -> dict[str, Any]:
        return self._whole.episode(index)

    def _mapped(self, functions: Sequence[UserFunction]) -> Self:
        return type(self)(self._whole._mapped(functions), self._numbers)

    def batch_driver(self) -> BatchDriver:
        whole = self._whole.batch_driver()
        return SelectionDriver.around(
            whole, population=self._driver.population, dataset=self._whole, numbers=self._numbers
        )

    _stored_driver = batch_driver


def _new_driver(description: Description, options: Options) -> BatchDriver:
    description = options.with_chosen_columns(description)
    source, engine = description.source, options.engine
    array_type, samples = options.arrays_on(engine), options.samples_of(description)
    stats = partial(source_stats, source, samples.cameras, options.decode_parallelism, engine.counters)
    description.meta._complete(samples.cameras, stats)
    description.meta._swapped = frozenset(key for key, each in samples.cameras.items() if each.is_swapped)
    if description.population is not None:
        description.meta._sample_rows = description.population.layout()
    if source.added_keys:
        description = replace(description, meta=derived_meta(description.meta, samples))
    population = Population.whole(source.edges) if description.population is None else description.population
    engine.choose_route(lambda: samples.streams_of(population.rows(np.arange(1))) if len(population) else [])
    credentials = [Credentials(options.storage_options)] if source.is_remote else []
    return BatchDriver(description, samples, population, engine, array_type, credentials)


def _transforms_by_camera(given: ImageTransforms, cameras: Sequence[Any]) -> Mapping[Any, Any]:
    return given if isinstance(given, Mapping) and not callable(given) else dict.fromkeys(cameras, given)


def _chosen(indices: Any, count: int, source: str) -> Spans:
    check_unmasked(
        indices, f"{source}: the selection", "Give filled(False) of booleans, or compressed() of numbers."
    )
    given = indices
    try:
        if isinstance(indices, slice):
            given = np.arange(*indices.indices(count))
        elif not hasattr(indices, "shape") and not isinstance(indices, Mapping):
            given, rest = [], iter(indices)
            while chunk := list(islice(rest, _LISTED_AT_ONCE)):
                given += chunk
                if len(chunk) == _LISTED_AT_ONCE and not isinstance(chunk[0], bool | np.bool_):
                    checked_indices(chunk, count, source, "sample")  # It may be far too long to list.
        given = np.asarray(given)
    except (TypeError, ValueError):
        given = np.empty((), object)
    if given.dtype == bool and given.shape != (count,):
        raise BadValueError(f"{source}: select needs {count} booleans, not the shape {given.shape}.")
    numbers = (
        Spans.where(given)
        if given.dtype == bool
        else Spans.of(checked_indices(given, count, source, "sample"))
    )
    if not numbers.size:
        raise BadValueError(f"{source}: select was given no samples.")
    return numbers
