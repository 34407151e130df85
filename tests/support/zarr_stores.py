"""Replay buffers, written and read by the zarr library."""

import warnings
from contextlib import contextmanager

import numpy as np

from support.media import paint, write_video


def blosc(version=2, cname="lz4", shuffle=1, blocksize=0, clevel=5):
    import numcodecs
    import zarr

    if version == 2:
        return numcodecs.Blosc(cname, clevel, shuffle, blocksize)
    shuffle = ("noshuffle", "shuffle", "bitshuffle")[shuffle]
    return zarr.codecs.BloscCodec(cname=cname, clevel=clevel, shuffle=shuffle, blocksize=blocksize)


def image_codec(name, **options):
    import imagecodecs.numcodecs
    import numcodecs

    numcodecs.register_codec(codec := getattr(imagecodecs.numcodecs, name))
    return codec(**options)


@contextmanager
def opened(path, mode="r", **options):
    """The root group. zarr warns of each member that it writes twice, and of codecs outside its standard."""
    import zarr

    is_zip = str(path).endswith(".zip")
    store = zarr.storage.ZipStore(path, mode=mode) if is_zip else zarr.storage.LocalStore(path)
    with warnings.catch_warnings(action="ignore"):
        yield zarr.open_group(store, mode="a" if mode == "w" else mode, **options)
        store.close()


def write_store(path, arrays, ends, version=2, rows=4, shard_rows=None, attributes=None, **options):
    """`arrays` has by path the values, or a pair of them and that array's own options."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with opened(path, "w", zarr_format=version, attributes=attributes) as root:
        ends = np.asarray(ends)
        root.create_array("meta/episode_ends", shape=ends.shape, dtype=ends.dtype)[...] = ends
        for key, given in arrays.items():
            values, own = given if isinstance(given, tuple) else (given, {})
            usual = {
                "dtype": values.dtype,
                "chunks": (rows, *values.shape[1:]),
                "shards": shard_rows and (shard_rows, *values.shape[1:]),
                "compressors": blosc(version, "zstd", 2, 1 << 15),
            }
            root.create_array(f"data/{key}", shape=values.shape, **usual | options | own)[...] = values
    return path


def stored(path, key):
    with opened(path) as root:
        return root[f"data/{key}"][...]


def write_recording(folder, lengths, frames=None, times=None, **video_options):
    """As diffusion_policy's real robot records: rows at 10 fps, and cameras 0 and 2 at 30 fps.

    Each video's frame n is painted with 10,000 times its camera, plus 1,000 times its episode, plus n.
    """
    steps = np.concatenate([np.arange(length) for length in lengths])
    arrays = {
        "action": steps[:, None] * np.ones(2),
        "timestamp": 1.67e9 + steps * 0.1 if times is None else times,
    }
    write_store(folder / "replay_buffer.zarr", arrays, np.cumsum(lengths))
    for episode, count in enumerate(frames or [3 * length for length in lengths]):
        for camera in (0, 2):
            numbers = 10_000 * camera + 1000 * episode + np.arange(count)
            write_video(folder / f"videos/{episode}/{camera}.mp4", numbers, **video_options)
    return folder


def write_examples(folder):
    """Small stores with the names and the layouts of Push-T's and UMI's."""
    pictures, numbers = np.stack([paint(number, (32, 32)) for number in range(8)]), np.ones((8, 3), "f4")
    arrays = {"img": pictures.astype("f4"), "state": numbers, "action": numbers}
    write_store(folder / "pusht_cchi_v7_replay.zarr", arrays, [5, 8])
    arrays = {f"robot0_{name}": numbers for name in ("eef_pos", "eef_rot_axis_angle", "gripper_width")}
    arrays["camera0_rgb"] = pictures, {"chunks": (1, 32, 32, 3), "compressors": image_codec("Jpegxl")}
    write_store(folder / "cup_in_the_wild.zarr.zip", arrays, [5, 8])
