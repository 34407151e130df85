import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import framefeed as ff
from support.media import oracle, painted_numbers, write_video


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "a.mp4", 36, gop=12)


def test_one_group_for_each_request_and_gop(clip):
    groups = ff.gop_groups([(clip, [9, 6, 8, 6]), (clip, [30, 1, 13])])
    described = [
        (g.source_index, g.frame_ids, g.frame_positions, g.first_frame_id, g.gop_len) for g in groups
    ]
    assert described == [
        (0, [6, 8, 9], [[1, 3], [2], [0]], 0, 12),
        (1, [1], [[1]], 0, 12),
        (1, [13], [[2]], 12, 12),
        (1, [30], [[0]], 24, 12),
    ]
    assert groups[0].gop_data == groups[1].gop_data and groups[0].source_name == str(clip)
    with ff.Decoder() as decoder:
        decoded = decoder.decode_groups(groups)
        assert decoder.counters.packets_decoded == 10 + 2 + 7  # The first two groups share one decode.
        assert np.array_equal(decoder.decode_groups(groups, as_bgr=True)[0].data, decoded[0].data[:, ::-1])
    first, second = ff.scatter(groups, decoded)
    assert painted_numbers(first.data) == first.indices.tolist() == [9, 6, 8, 6]
    assert painted_numbers(second.data) == [30, 1, 13]
    assert second.timestamps_ns.tolist() == ff.Video(clip).timestamps_ns[[30, 1, 13]].tolist()
    with pytest.raises(ValueError, match="closed"):
        decoder.decode_groups(groups)


def test_groups_decode_in_another_process_with_one_thread_and_no_source(clip):
    groups = ff.gop_groups([(clip, [20, 15])])
    expected = oracle(clip)[[15, 20]]
    clip.unlink()
    script = """
import pickle, sys, threading, framefeed as ff
decoded = ff.Decoder(decode_parallelism=256).decode_groups(pickle.load(sys.stdin.buffer))
pickle.dump((decoded, threading.active_count(), "torch" in sys.modules), sys.stdout.buffer)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(groups), capture_output=True, check=True
    )
    decoded, threads, imported_torch = pickle.loads(done.stdout)
    assert np.array_equal(decoded[0].data, expected)
    assert threads <= 2 and not imported_torch


def test_mixed_codecs_and_sizes_in_changing_order(tmp_path):
    kinds = [
        ("h264", (64, 96)),
        ("h264", (128, 64)),
        ("hevc", (64, 96)),
        ("av1", (96, 96)),
        ("vp9", (65, 97)),
    ]
    paths = [
        write_video(tmp_path / f"{i}.mp4", range(100 * i, 100 * i + 9), c, size=s)
        for i, (c, s) in enumerate(kinds)
    ]
    decoder = ff.Decoder(decode_parallelism=1)
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(5).tolist()
        groups = ff.gop_groups([(paths[i], [7, 2]) for i in order])
        for i, frames in zip(order, ff.scatter(groups, decoder.decode_groups(groups)), strict=True):
            assert (painted_numbers(frames.data), frames.data.shape[2:]) == (
                [100 * i + 7, 100 * i + 2],
                kinds[i][1],
            )
    assert decoder.counters.peak_parallel_decodes == 1


def test_bundles_that_have_only_their_checksum_in_common_share_no_decode(clip):
    (group,) = ff.gop_groups([(clip, [0])])
    data, times = bytearray(group.gop_data), ff.Video(clip).timestamps_ns
    at = data.index(times[1:3].astype("<i8").tobytes())
    for place, byte in enumerate(bytes.fromhex("410671db01"), at):  # CRC-32 misses its own polynomial.
        data[place] ^= byte
    decoder = ff.Decoder()
    decoder.decode_groups([group, dataclasses.replace(group, gop_data=bytes(data))])
    assert decoder.counters.packets_decoded == 2


def test_any_damage_to_a_bundle_is_refused(clip):
    (group,) = ff.gop_groups([(clip, [3])])
    data = group.gop_data
    flipped = [
        data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in [*range(20), *range(20, len(data), 97)]
    ]
    for damaged in [b"", data[:7], data[:-1], data + b"\0", "text", *flipped]:
        with pytest.raises(ValueError, match=r"a\.mp4 \(GOP of frame 0\): gop_data cannot be used"):
            ff.Decoder().decode_groups([dataclasses.replace(group, gop_data=damaged)])


def test_groups_that_do_not_belong_together_are_refused(clip):
    groups = ff.gop_groups([(clip, [3, 15])])
    decoded = ff.Decoder().decode_groups(groups)
    with pytest.raises(ValueError, match="not among"):
        ff.Decoder().decode_groups([dataclasses.replace(groups[0], gop_data=groups[1].gop_data)])
    with pytest.raises(ValueError, match="in one order"):
        ff.scatter(groups, decoded[::-1])
    with pytest.raises(ValueError, match="missing or repeated"):
        ff.scatter(groups[1:], decoded[1:])


def test_a_request_for_no_frames_is_refused_since_it_would_shift_the_results(clip):
    with pytest.raises(ValueError, match="request 0 asks for no frames"):
        ff.gop_groups([(clip, []), (clip, [5])])


def test_a_stored_version_1_bundle_decodes():
    data = (Path(__file__).parents[1] / "stored/bundle_v1.bin").read_bytes()
    (frames,) = ff.Decoder().decode_groups(
        [ff.GopGroup(data, 0, "stored", [8, 11, 15], [[0], [1], [2]], 8, 8)]
    )
    assert painted_numbers(frames.data) == [8, 11, 15]
