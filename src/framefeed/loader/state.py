"""How far a loader has come, and the plain data that says so.

Version 1 has `epoch`, `batches` and `order`. Version 2 adds any of `earlier`, the legs of the epoch before
the one that `order` and `batches` describe; `sampler`, a `Mark`; `shard_sampler`; and `choice`, a
checksum of the selection, mixture or weights. A state that needs none of those is written as version 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from framefeed.arguments import whole_number
from framefeed.errors import BadValueError
from framefeed.loader.order import Order
from framefeed.loader.samplers import Mark, Sampler
from framefeed.loader.sharding import EpochSegment, ShardOptions

_MAX_LEGS = 10_000


class Place(NamedTuple):
    epoch: int = 0
    legs: tuple[EpochSegment, ...] = ()
    """The last is the current one."""
    mark: Mark = Mark()

    def dealt(self, deal: ShardOptions) -> Self:
        """With a current leg that deals in this way."""
        legs = tuple(leg for leg in self.legs if leg.batches)
        return self._replace(legs=legs if legs and legs[-1].deal == deal else (*legs, EpochSegment(deal, 0)))

    def after(self, batches: int) -> Self:
        return self._replace(legs=(*self.legs[:-1], EpochSegment(self.legs[-1].deal, batches)))


def _settings(order: Order, deal: ShardOptions) -> dict[str, Any]:
    sizes = {"samples": order.samples, "batch_size": deal.batch_size, "drop_last": deal.drop_last}
    shuffling = {"shuffle": order.shuffle, "seed": order.seed, "world_size": deal.world_size}
    return sizes | shuffling | {"block_size": order.block_size, "pool_blocks": order.pool_blocks}


def to_state(place: Place, order: Order, sampler: Sampler | None) -> dict[str, Any]:
    *earlier, (deal, batches) = place.legs
    added = {
        "earlier": [leg.deal._asdict() | {"batches": leg.batches} for leg in earlier] or None,
        "sampler": {key: each for key, each in place.mark._asdict().items() if each is not None} or None,
        "shard_sampler": (sampler and sampler.is_sharded) or None,
        "choice": order.checksum,
    }
    added = {key: value for key, value in added.items() if value is not None}
    first = {"epoch": place.epoch, "batches": batches, "order": _settings(order, deal)}
    return {"version": 2 if added else 1, **first, **added}


def from_state(state: Any, order: Order, sampler: Sampler | None, deal: ShardOptions) -> Place:
    is_state = isinstance(state, Mapping) and isinstance(state.get("order"), Mapping)
    if not is_state or state.get("version") not in (1, 2):
        raise BadValueError(
            "This is not a loader state of version 1 or 2. Pass what state_dict() returned, "
            "to the framefeed that wrote it or a newer one."
        )
    is_sharded = bool(sampler and sampler.is_sharded)
    saved = {**state["order"], "shard_sampler": state.get("shard_sampler", False)}
    # Ranks that each have a sampler of their own cannot take over each other's samples.
    is_elastic = not sampler or is_sharded or not (state.get("batches") or state.get("earlier"))
    for name, value in (_settings(order, deal) | {"shard_sampler": is_sharded}).items():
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
    if not isinstance(earlier, list | tuple) or len(earlier) > _MAX_LEGS:
        raise BadValueError(f"The state is damaged: `earlier` is not a list of at most {_MAX_LEGS} entries.")
    legs, left = tuple(map(_leg, [*earlier, saved | {"batches": state.get("batches")}])), order.samples
    for old, batches in () if sampler else legs:
        if batches > old.batch_count(left):
            raise BadValueError(
                f"The state is at batch {batches} of {old.batch_count(left)}, so it is damaged."
            )
        left -= old.dealt(batches, left)
    mark, kinds = state.get("sampler", {}), {"epoch": int, "random": str, "checksum": int}
    if not isinstance(mark, Mapping) or not all(
        isinstance(each, kinds.get(key, ())) for key, each in mark.items()
    ):
        raise BadValueError("The state is damaged: `sampler` is not what state_dict() wrote.")
    return Place(whole_number("epoch", state.get("epoch"), 0), legs, Mark(**mark))


def _leg(entry: Any) -> EpochSegment:
    entry = entry if isinstance(entry, Mapping) else {}
    world_size, batch_size = (whole_number(name, entry.get(name), 1) for name in ("world_size", "batch_size"))
    deal = ShardOptions(world_size, batch_size, bool(entry.get("drop_last")))
    return EpochSegment(deal, whole_number("batches", entry.get("batches"), 0))
