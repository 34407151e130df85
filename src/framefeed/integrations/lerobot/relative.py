"""A mixture file's relative actions, in lerobot's trainer.

A policy must turn them back on the robot, which only lerobot's own pair of steps does. So the trainer gets
absolute actions, its first step makes them relative, and the statistics are those of the result.
"""

from dataclasses import replace
from typing import Any

from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError
from framefeed.mixture.derived import Relative, relative_joints
from framefeed.mixture.file import MixtureFile
from framefeed.samples.meta import element_names

_ACTION, _STATE = "action", "observation.state"


def with_absolute_actions(config: Any, file: MixtureFile) -> MixtureFile:
    """The file without its `relative`, if the policy does just the same itself."""
    if not any(source.derived.relative for source in file.sources):
        return file
    policy = config.trainable_config
    if not (getattr(policy, "use_relative_actions", False) and hasattr(policy, "relative_exclude_joints")):
        can_turn = hasattr(policy, "use_relative_actions") and hasattr(policy, "relative_exclude_joints")
        raise BadValueError(
            f"{file.path} has relative actions, and this policy would not turn them back on the robot.",
            remedy="Pass --policy.use_relative_actions=true."
            if can_turn
            else "Take relative out, or train pi0 or pi05.",
        )
    for number, source in enumerate(file.sources):
        pairs = [
            [config.rename_map.get(name := source.rename.get(key, key), name) for key in pair]
            for pair in source.derived.relative.items()
        ]
        if (
            pairs != [[_ACTION, _STATE]]
            or config.rename_map.keys() & {_ACTION, _STATE}
            or {*config.rename_map.values()} & {_ACTION, _STATE}
        ):
            raise BadValueError(
                f"{file.path}: lerobot makes every source's {_ACTION!r} relative to its {_STATE!r}, "
                f"and source {number} asks for something else.",
                remedy="Give every source that pair in relative, and rename those two keys only in the file.",
            )
        if {*source.derived.absolute} != {*policy.relative_exclude_joints}:
            raise BadValueError(
                f"{file.path}: source {number} keeps {list(source.derived.absolute)} absolute, and the "
                f"policy keeps {policy.relative_exclude_joints}.",
                remedy="Make its absolute equal --policy.relative_exclude_joints.",
            )
    sources = [replace(each, derived=replace(each.derived, relative={})) for each in file.sources]
    return replace(file, sources=sources)


def take_relative_stats(config: Any, dataset: Dataset) -> None:
    """Put the statistics of relative actions in `dataset.meta`, and names that lerobot's step can read."""
    if dataset.batch_driver().samples.forms[_STATE].window[:1] not in ((), (1,)):
        cause = "This policy takes several states, and lerobot's step would not subtract the present one."
        raise BadValueError(cause, remedy="Take relative out of the mixture's file.")
    is_relative = relative_joints(dataset, _ACTION, _STATE, config.trainable_config.relative_exclude_joints)
    dataset.features[_ACTION]["names"] = element_names(dataset.features[_ACTION]) or None
    relative = dataset.map_columns(Relative(_ACTION, _STATE, is_relative))
    dataset.meta.stats[_ACTION] = relative.compute_stats()[_ACTION]
