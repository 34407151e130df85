"""The step of a policy's input pipeline that gives a robot's pictures the geometry of training.

Checkpoints name this module and its class, so both keep their names. lerobot imports them as it loads such a
checkpoint, and so fails where framefeed is not installed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lerobot.configs import PipelineFeatureType
from lerobot.processor import ObservationProcessorStep

from framefeed.errors import BadTypeError, BadValueError, errors_within
from framefeed.samples.preprocessor import Preprocessor, from_config


class PreprocessorStep(ObservationProcessorStep):  # type: ignore[misc]
    """Takes pictures as lerobot's pipelines have them, (..., channels, height, width), and keeps their type.

    Args:
        preprocessor: The content of a `Preprocessor`'s file.
        dataset_index: Which source of a mixture the robot is like, where the sources differ.
    """

    def __init__(self, preprocessor: dict[str, Any], dataset_index: int | None = None) -> None:
        self._config, self._dataset_index = preprocessor, dataset_index
        with errors_within("framefeed's step in the checkpoint"):
            self._preprocessor = Preprocessor(settings := from_config(preprocessor))
            if dataset_index not in (None, *(each.dataset_index for each in settings)):
                raise BadValueError(f"no source has the dataset_index {dataset_index!r:.80}. Correct it.")
        self._settings = {each.camera: each for each in settings}
        self._sources = {
            key: [each.dataset_index for each in settings if each.camera == key] for key in self._settings
        }

    def get_config(self) -> dict[str, Any]:
        return {"preprocessor": self._config, "dataset_index": self._dataset_index}

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return observation | {
            key: self._shaped(key, observation[key]) for key in self._settings.keys() & observation
        }

    def transform_features(self, features: Any) -> Any:
        observed = dict(features[PipelineFeatureType.OBSERVATION])
        for key in self._settings.keys() & observed:
            settings, shape = self._settings[key], observed[key].shape
            size: Sequence[int] = settings.image_size or (settings.crop[2:] if settings.crop else shape[-2:])
            observed[key] = replace(observed[key], shape=(*shape[:-2], *size))
        return {**features, PipelineFeatureType.OBSERVATION: observed}

    def _shaped(self, key: str, given: Any) -> Any:
        pictures, is_depth = torch.as_tensor(given), self._settings[key].depth is not None
        if pictures.ndim < 3 or pictures.shape[-3] != (1 if is_depth else 3):
            raise BadTypeError(
                f"{key!r} must be (..., channels, height, width), not {tuple(pictures.shape)}."
            )
        is_scaled = pictures.is_floating_point() and not is_depth
        levels = pictures.detach().float() if is_depth or is_scaled else pictures
        if is_scaled:
            if not 0 <= levels.min() <= levels.max() <= 1:
                raise BadValueError(f"{key!r} must be uint8, or floats from 0 to 1, before it is normalised.")
            levels = (levels * 255).round_().to(torch.uint8)
        frames = levels.reshape(-1, *pictures.shape[-3:]).permute(0, 2, 3, 1).cpu().numpy()
        # A camera that the robot's own source lacks is black, so any source may shape it.
        sources = self._sources[key]
        index = sources[0] if self._dataset_index not in (None, *sources) else self._dataset_index
        with errors_within("framefeed's step in policy_preprocessor.json"):
            shaped = [self._preprocessor(frame, key, dataset_index=index) for frame in frames]
        result = torch.from_numpy(np.stack(shaped)).to(pictures.device)
        result = result.reshape(*pictures.shape[:-3], *result.shape[1:])
        return (result / 255 if is_scaled else result).to(pictures.dtype)
