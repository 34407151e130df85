"""Our loader inside lerobot's trainer.

The trainer builds torch DataLoaders, and accelerate rebuilds them with a batch sampler for this rank. That
sampler holds the order, the resumed position and the sharding, so only the reading is replaced.
"""

from collections.abc import Iterator
from typing import Any

from framefeed.integrations.lerobot.datasets import Served
from framefeed.loader.loader import Loader, seed_workers_from
from framefeed.loader.samplers import ForeseeableSampler


class _Rows(ForeseeableSampler):
    """A batch sampler's batches, through any `Subset`s, as the dataset's own sample numbers."""

    def __init__(self, batch_sampler: Any, subsets: list[Any]) -> None:
        self._batch_sampler, self._subsets = batch_sampler, subsets

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self._batch_sampler:
            for subset in self._subsets:
                batch = [subset.indices[index] for index in batch]
            yield batch


class _Replacement:
    """Stands in for a DataLoader, inside accelerate's wrapper, which moves each batch to the device."""

    def __init__(self, prepared: Any, loader: Loader) -> None:
        self._prepared, self._original, self.loader = prepared, prepared.base_dataloader, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        # The trainer restores the wrapper's epoch when it resumes, and `Augment` draws by epoch.
        self.loader.set_epoch(self._prepared.iteration)
        return map(_without_float64, self.loader)


def _without_float64(batch: dict[str, Any]) -> dict[str, Any]:
    """Policies take float32, as lerobot's own reader gives it. DROID and LIBERO store float64."""
    import torch

    wide = [key for key, each in batch.items() if getattr(each, "dtype", None) is torch.float64]
    return batch | {key: batch[key].float() for key in wide}


def take_over(prepared: Any, seed: int, look_ahead: str) -> Loader | None:
    """Have what `accelerator.prepare` made of a DataLoader use our loader, if its dataset is ours."""
    import torch.utils.data

    original, subsets = prepared.base_dataloader, []
    dataset = original.dataset
    while isinstance(dataset, torch.utils.data.Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not isinstance(dataset, Served):
        return None
    options: dict[str, Any] = {}
    if dataset.image_transforms is not None and original.num_workers:
        # Python transforms need processes of their own.
        names = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context")
        options = {name: getattr(original, name) for name in names}
    loader = dataset.dataset.to_dataloader(
        batch_sampler=_Rows(original.batch_sampler, subsets),
        collate_fn=None if original.collate_fn is torch.utils.data.default_collate else original.collate_fn,
        pin_memory=original.pin_memory,
        seed=seed,
        look_ahead=look_ahead,
        **options,
    )
    seed_workers_from(loader, original.generator or torch.default_generator)
    prepared.base_dataloader = _Replacement(prepared, loader)
    return loader
