"""`Latest`: values that hold until their topic's next message."""

from dataclasses import dataclass

from framefeed.errors import BadTypeError


@dataclass(frozen=True)
class Latest:
    """A path whose value at a tick is that of its last message at or before the tick. Immutable; pickles.

    It is for commands and instructions that are published only when they change. Ticks before the topic's
    first message give no sample. It never ends an episode, and `tolerance_s` does not apply to it.
    """

    path: str

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise BadTypeError(
                f'Latest takes one path, such as "/gripper_cmd.data", not {self.path!r:.200}.',
                remedy="To join several, give a list with a Latest for each.",
            )
