"""`meta.stats` of recordings: the numbers of all samples, and the pixels of a few."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.engine.read import Request
from framefeed.errors import BadValueError
from framefeed.pixels.convert import PixelFormat, unit_floats
from framefeed.samples.samples import Samples
from framefeed.samples.spans import Spans
from framefeed.samples.stats import QUANTILES, Stats, compute_stats

SAMPLED_FRAMES = 100
_FRAMES_AT_ONCE = 4
_SAMPLED_SIDE = 128


def recording_stats(samples: Samples, decode_parallelism: int | None, counters: Counters) -> Stats:
    engine, rows = Engine(decode_parallelism, counters), int(samples.source.edges[-1])
    stats = compute_stats(samples, Spans.range(0, rows))
    for key in samples.cameras:
        frames = _sampled_pixels(samples, key, engine)
        if frames and (values := np.concatenate(frames, axis=1)).size:
            stats[key] = _by_channel(values) | {"count": np.array([len(frames)])}
    return stats


def _sampled_pixels(samples: Samples, key: str, engine: Engine) -> list[NDArray[np.float32]]:
    """(channels, pixels) of frames as they were recorded, spread over all rows. Colour is from 0 to 1."""
    camera, total = samples.cameras[key], int(samples.source.edges[-1])
    pixels = PixelFormat(camera.pixels.content, to_float=camera.pixels.to_float or unit_floats)
    spread = np.linspace(0, total - 1, min(total, SAMPLED_FRAMES)).round().astype(np.int64)
    found = []
    for rows in np.split(spread, range(_FRAMES_AT_ONCE, len(spread), _FRAMES_AT_ONCE)):
        output = engine.output(pixels, 1)
        with suppress(BadValueError):  # Damage is for the loader to raise, or to skip.
            shares = samples.source.frames(key, rows, samples.episodes_of(rows))
            engine.read([Request(stream, ids, output, slots) for stream, ids, slots in shares])
            for slot in range(len(rows)):
                frame = output.take(slot)[0]
                step = -(-max(frame.shape[1:]) // _SAMPLED_SIDE)
                values = frame[:, ::step, ::step].reshape(len(frame), -1)
                found.append(values[:, np.isfinite(values).all(0)])  # Float depth has NaN for no reading.
    return found


def _by_channel(values: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
    stats = {
        "min": values.min(1),
        "max": values.max(1),
        "mean": values.mean(1, np.float64),
        "std": values.std(1, np.float64),
    }
    stats |= dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), axis=1)))
    return {name: each.astype(np.float64).reshape(-1, 1, 1) for name, each in stats.items()}
