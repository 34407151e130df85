"""How far a loader has come, and the plain data that says so.

Version 1 has `epoch`, `batches` and `order`. Version 2 adds any of `earlier`, the epoch's segments before
the one that `order` and `batches` describe; `sampler`, a `SamplerState`; `shard_sampler`; and `choice`,
a checksum of the selection, mixture or weights. A state that needs none of those is written as version 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from framefeed.arguments import whole_number
from framefeed.errors import BadValueError
from framefeed.loader.order import EpochSegment, Order, ShardOptions
from framefeed.loader.samplers import Sampler, SamplerState

_MAX_SEGMENTS = 10_000


class EpochPosition(NamedTuple):
    """An epoch, and the batches of it that have been handed over."""

    epoch: int = 0
    segments: tuple[EpochSegment, ...] = ()
    """The last is the current one."""
    sampler_state: SamplerState = SamplerState()

    def sharded_by(self, sharding: ShardOptions) -> Self:
        """The same position, with a current segment that is sharded in this way."""
        segments = tuple(segment for segment in self.segments if segment.batches)
        return self._replace(
            segments=segments
            if segments and segments[-1].sharding == sharding
            else (*segments, EpochSegment(sharding, 0))
        )

    def after(self, batches: int) -> Self:
        return self._replace(
            segments=(*self.segments[:-1], EpochSegment(self.segments[-1].sharding, batches))
        )


class Progress:
    """A loader's position. The loader shares it with its passes, and only the current pass moves it."""

    def __init__(self) -> None:
        self.position = EpochPosition()
        self.current_pass: object | None = None
        """A token for the pass over the position's epoch, once one has been made."""
        self.finished_passes: dict[tuple[int, int], int] = {}
        """By rank and world size, the epoch after the last finished pass. It may be the dataset's record."""

    def go_to(self, epoch: int) -> None:
        """Go to the start of an epoch. A loaded state of that epoch keeps its position until it is used."""
        if whole_number("epoch", epoch, 0) != self.position.epoch or self.current_pass is not None:
            self.position, self.current_pass = EpochPosition(int(epoch)), None


def _settings(order: Order, sharding: ShardOptions) -> dict[str, Any]:
    sizes = {"samples": order.samples, "batch_size": sharding.batch_size, "drop_last": sharding.drop_last}
    shuffling = {"shuffle": order.shuffle, "seed": order.seed, "world_size": sharding.world_size}
    return sizes | shuffling | {"block_size": order.block_size, "pool_blocks": order.pool_blocks}


def to_state(position: EpochPosition, order: Order, sampler: Sampler | None) -> dict[str, Any]:
    *earlier, (sharding, batches) = position.segments
    added = {
        "earlier": [segment.sharding._asdict() | {"batches": segment.batches} for segment in earlier] or None,
        "sampler": {key: each for key, each in position.sampler_state._asdict().items() if each is not None}
        or None,
        "shard_sampler": (sampler and sampler.is_sharded) or None,
        "choice": order.checksum,
    }
    added = {key: value for key, value in added.items() if value is not None}
    first = {"epoch": position.epoch, "batches": batches, "order": _settings(order, sharding)}
    return {"version": 2 if added else 1, **first, **added}


def from_state(state: Any, order: Order, sampler: Sampler | None, sharding: ShardOptions) -> EpochPosition:
    is_state = isinstance(state, Mapping) and isinstance(state.get("order"), Mapping)
    if not is_state or state.get("version") not in (1, 2):
        raise BadValueError(
            "This is not a loader state of version 1 or 2. Pass what state_dict() returned, "
            "to the framefeed that wrote it or a newer one."
        )
    is_sharded = bool(sampler and sampler.is_sharded)
    saved = {**state["order"], "shard_sampler": state.get("shard_sampler", False)}
    if type(saved.get("samples")) is int and saved["samples"] < order.samples:
        state = _after_growth(state, order, sampler)
        saved["samples"] = order.samples
    # Ranks that each have a sampler of their own cannot take over each other's samples.
    is_elastic = not sampler or is_sharded or not (state.get("batches") or state.get("earlier"))
    for name, value in (_settings(order, sharding) | {"shard_sampler": is_sharded}).items():
        if saved.get(name) != value and (
            name not in ShardOptions._fields or (name == "world_size" and not is_elastic)
        ):
            raise BadValueError(
                f"The state was saved with {name}={saved.get(name)!r}, but this loader has "
                f"{value!r}, so the remaining samples would differ. Match it, or use set_epoch()."
            )
    if state.get("choice") != order.checksum:
        raise BadValueError(
            "The state was saved with another selection, mixture or weights, so the remaining samples "
            "would differ. Match them, or use set_epoch()."
        )
    earlier = state.get("earlier", [])
    if not isinstance(earlier, list | tuple) or len(earlier) > _MAX_SEGMENTS:
        raise BadValueError(
            f"The state is damaged: `earlier` is not a list of at most {_MAX_SEGMENTS} entries."
        )
    segments, left = (
        tuple(map(_segment, [*earlier, saved | {"batches": state.get("batches")}])),
        order.samples,
    )
    for old, batches in () if sampler else segments:
        if batches > old.batch_count(left):
            raise BadValueError(
                f"The state is at batch {batches} of {old.batch_count(left)}, so it is damaged."
            )
        left -= old.samples_given(batches, left)
    sampler_state, kinds = state.get("sampler", {}), {"epoch": int, "random": str, "checksum": int}
    if not isinstance(sampler_state, Mapping) or not all(
        isinstance(each, kinds.get(key, ())) for key, each in sampler_state.items()
    ):
        raise BadValueError("The state is damaged: `sampler` is not what state_dict() wrote.")
    return EpochPosition(
        whole_number("epoch", state.get("epoch"), 0), segments, SamplerState(**sampler_state)
    )


def _after_growth(state: Mapping[str, Any], order: Order, sampler: Sampler | None) -> Mapping[str, Any]:
    """A state from between two epochs holds for a dataset that has gained samples since."""
    earlier, before = state.get("earlier", []), state["order"]["samples"]
    entries = [*earlier[:_MAX_SEGMENTS]] if isinstance(earlier, list | tuple) else [None]
    segments, left = (
        list(map(_segment, [*entries, {**state["order"], "batches": state.get("batches")}])),
        before,
    )
    for old, batches in segments[:-1]:
        left -= old.samples_given(batches, left)
    has_begun = any(each.batches for each in segments)
    if has_begun and (sampler or segments[-1].batches != segments[-1].sharding.batch_count(left)):
        raise BadValueError(
            f"The state was saved in mid-epoch with samples={before}, but this loader has {order.samples}, "
            "so the remaining samples would differ.",
            remedy="Once a dataset has grown, load a state that was saved between epochs, or set_epoch().",
        )
    epoch = whole_number("epoch", state.get("epoch"), 0) + has_begun
    return {**state, "epoch": epoch, "batches": 0, "earlier": [], "choice": order.checksum}


def _segment(entry: Any) -> EpochSegment:
    entry = entry if isinstance(entry, Mapping) else {}
    world_size, batch_size = (whole_number(name, entry.get(name), 1) for name in ("world_size", "batch_size"))
    sharding = ShardOptions(world_size, batch_size, bool(entry.get("drop_last")))
    return EpochSegment(sharding, whole_number("batches", entry.get("batches"), 0))
