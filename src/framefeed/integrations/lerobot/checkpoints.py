"""What framefeed adds to a checkpoint: its flags, for `--resume`, and the pictures' geometry, for the robot.

The geometry is a step in the policy's input pipeline. Batches from the dataset have that geometry already, so
they go through the pipeline without the step. It is saved, published and run in simulation with the step.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from framefeed.dataset.dataset import Dataset
from framefeed.errors import BadValueError
from framefeed.integrations.lerobot.patching import lerobot_module, replaced
from framefeed.samples.camera import LiveDepth
from framefeed.samples.preprocessor import as_config, evaluation_settings

FLAGS_FILE = "framefeed.json"
VERSION = 1


class Flags(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The flags of `framefeed train` that lerobot does not record. None stands for one that was not given."""

    cache: str | None = None
    cache_dir: str | None = None
    look_ahead: str | None = None
    image_size: tuple[int, int] | None = None
    letterbox: bool | None = None
    augment: str | None = None
    cameras: list[str] | None = None
    frames_by: str | None = None
    decode_parallelism: int | None = None

    def resumed_from(self, folder: Path) -> Self:
        """These flags, over those of the run that wrote a pretrained_model folder, if it recorded any."""
        if not (path := folder / FLAGS_FILE).exists():
            return self
        try:
            if (saved := msgspec.json.decode(path.read_bytes(), type=_Saved)).version != VERSION:
                raise ValueError(f"its version is {saved.version}, not {VERSION}")
            flags = msgspec.convert(saved.flags, type(self))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            remedy = "Look for a newer framefeed, or delete the file and repeat the first run's flags."
            raise BadValueError(f"{path} cannot be used: {error}.", file=str(path), remedy=remedy) from None
        return replace(flags, **{name: value for name, value in asdict(self).items() if value is not None})

    def save(self, folder: Path) -> None:
        (folder / FLAGS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(_Saved(VERSION, self))))


class _Saved(msgspec.Struct):
    version: int
    flags: Any


class Checkpoints:
    """One run's additions. `describe` is called once the dataset is open, before any pipeline is made."""

    def __init__(self) -> None:
        self.flags = Flags()
        self._step_config: Any = None

    def describe(self, flags: Flags, dataset: Dataset, rename_map: dict[str, str]) -> None:
        settings = evaluation_settings(dataset.batch_driver().samples)
        changed = {each.camera for each in settings if each.changes_geometry}
        # The step changes only the geometry. Types and units stay as lerobot's own tools give them.
        settings = [
            replace(
                each,
                camera=rename_map.get(each.camera, each.camera),
                dtype="float32" if each.depth else "uint8",
                depth=each.depth and LiveDepth(),
            )
            for each in settings
            if each.camera in changed
        ]
        self.flags, self._step_config = flags, as_config(settings) if settings else None

    @contextmanager
    def patching(self, script: Any) -> Iterator[None]:
        """Replace the names through which the trainer's script makes its pipelines and hands them on."""
        makers = ("make_pre_post_processors", "make_reward_pre_post_processors")
        takers = ("publish_trained_model", "eval_policy_all")
        ours = {name: self._without_step(getattr(script, name)) for name in makers}
        ours |= {name: self._with_step(getattr(script, name)) for name in takers}
        save = self._with_step(script.save_checkpoint)

        def save_checkpoint(checkpoint_dir: Path, **arguments: Any) -> None:
            if script.is_main_process():  # The flags come first, so no whole checkpoint is without them.
                (folder := checkpoint_dir / script.PRETRAINED_MODEL_DIR).mkdir(parents=True, exist_ok=True)
                self.flags.save(folder)
            save(checkpoint_dir=checkpoint_dir, **arguments)

        with replaced(script, save_checkpoint=save_checkpoint, **ours), _trusting_our_step():
            yield

    def _without_step(self, make: Callable[..., Any]) -> Callable[..., Any]:
        """A pipeline that is loaded from a checkpoint has the step of the run that wrote it."""

        def make_pipelines(*arguments: Any, **options: Any) -> Any:
            pipeline, postprocessor = make(*arguments, **options)
            pipeline.steps = [step for step in pipeline.steps if not isinstance(step, _step_class())]
            return pipeline, postprocessor

        return make_pipelines

    def _with_step(self, take: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            bound = inspect.signature(take).bind(*arguments, **options)
            if self._step_config:
                bound.arguments["preprocessor"] = pipeline = copy.copy(bound.arguments["preprocessor"])
                # It goes by the policy's names for the cameras, so it follows the step that renames them.
                renaming = lerobot_module("processor").RenameObservationsProcessorStep
                at = next((n + 1 for n, step in enumerate(pipeline.steps) if isinstance(step, renaming)), 0)
                pipeline.steps = [
                    *pipeline.steps[:at],
                    _step_class()(self._step_config),
                    *pipeline.steps[at:],
                ]
            return take(*bound.args, **bound.kwargs)

        return call


def _step_class() -> Any:
    from framefeed.integrations.lerobot.step import PreprocessorStep  # Late, since it needs lerobot.

    return PreprocessorStep


@contextmanager
def _trusting_our_step() -> Iterator[None]:
    """lerobot imports another package's step only with trust_remote_code, which would trust all of them."""
    pipeline, name = lerobot_module("processor").DataProcessorPipeline, "_resolve_step_class"
    resolve: Any = getattr(pipeline, name, None)

    def resolve_ours(step_entry: dict[str, Any], trust_remote_code: bool = False) -> Any:
        is_ours = step_entry.get("class") == f"{_step_class().__module__}.{_step_class().__name__}"
        return resolve(step_entry, trust_remote_code=trust_remote_code or is_ours)

    with replaced(pipeline, **{name: staticmethod(resolve_ours)}):
        yield
