"""The compiled kernel, on each instruction set. `make test-sanitized` runs these under ASan and UBSan."""

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framefeed.pixels import _kernel, kernel
from framefeed.pixels.augment import Op
from framefeed.pixels.convert import plane_view
from support.pixels import coloured, program, rendered, resized, warped

COLOURS = [Op.BRIGHTNESS, Op.CONTRAST, Op.SATURATION, Op.HUE, Op.SHARPNESS]
GUARD = 0xA5
# Around each vector's length, where the ends of rows go wrong.
sides = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]) | st.integers(1, 140)
sizes = st.tuples(sides, sides)
seeds = st.integers(0, 1 << 30)


def noise(seed, size, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (channels, *size), np.uint8)


def padded(plane, padding):
    """In a buffer of its own that ends with the last sample, so that ASan sees a read past it."""
    rows = np.pad(plane, ((0, 0), (0, padding)), constant_values=GUARD).ravel()
    return rows[: len(rows) - padding].copy(), (plane.shape[1] + padding) * plane.itemsize


def as_planes(planes, padding=0, matrix=None):
    buffers, strides = zip(*(padded(plane, padding) for plane in planes))
    return buffers, strides, *planes[0].shape, matrix


def yuv(seed, size):
    return [noise(seed, size, 1)[0], *noise(seed + 1, [(side + 1) // 2 for side in size], 2)]


def render(planes, programs, size, bars=(0, 0, 0, 0), is_float=False, is_last=False):
    """The frame, on which all instruction sets agree, and beside which none writes."""
    top, left, bottom, right = bars
    frame = top + size[0] + bottom, left + size[1] + right
    channels = 3 if isinstance(planes[4], bool) else len(planes[0])
    blocks = []
    for path in kernel.paths():
        shape = (*frame, channels) if is_last else (channels, *frame)
        blocks.append(block := np.full((2, *shape), GUARD, np.float32 if is_float else np.uint8))
        position, layout = len(blocks) % 2, (*frame, top, left, *size, is_float, is_last)
        _kernel.render(_kernel.worker(path), ((planes, programs, 0, layout, block, position),))
        assert (block[1 - position] == GUARD).all()
        blocks[-1] = block[position]
        assert np.array_equal(blocks[-1], blocks[0]), path
    return blocks[0]


@st.composite
def boxes(draw, whole):
    lengths = [draw(st.sampled_from([1, side]) | st.integers(1, side)) for side in whole]
    rooms = np.subtract(whole, lengths).tolist()
    return (*(draw(st.sampled_from([0, room]) | st.integers(0, room)) for room in rooms), *lengths)


def steps_of(op):
    return st.tuples(st.just(op), st.floats(-0.5, 0.5) if op == Op.HUE else st.floats(0, 3) | st.just(100))


def test_this_processor_has_the_paths_that_it_reports():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    fast = ["avx512"] * ({"avx512bw", "avx512vl"} <= flags) + ["avx2"] * ("avx2" in flags)
    assert kernel.paths() == (*fast, "portable")


@settings(max_examples=300)
@given(st.data(), seeds, sizes, sizes, st.booleans(), st.integers(0, 40))
def test_any_program_gives_one_picture_in_every_layout(data, seed, whole, size, is_yuv, padding):
    steps = data.draw(st.lists(st.sampled_from([*COLOURS, Op.WARP]).flatmap(steps_of), max_size=8))
    size, box = data.draw(st.just((whole, None)) | st.tuples(st.just(size), boxes(whole)))
    shift = data.draw(st.tuples(*[st.integers(-side, side) for side in size]))
    programs = program(whole, size, box, steps, data.draw(st.floats(-360, 360)), shift)
    planes, matrix = (yuv(seed, whole), kernel._matrix(1, False)) if is_yuv else (noise(seed, whole), None)
    plain = render(as_planes(planes, 0, matrix), programs, size)
    bars, is_float, is_last = data.draw(st.tuples(st.tuples(*[st.integers(0, 5)] * 4), *[st.booleans()] * 2))
    expected = np.pad(plain, ((0, 0), bars[::2], bars[1::2]))
    expected = expected / np.float32(255) if is_float else expected
    frame = render(as_planes(planes, padding, matrix), programs, size, bars, is_float, is_last)
    assert np.array_equal(frame.transpose(2, 0, 1) if is_last else frame, expected)


@given(st.data(), seeds, sizes, sizes)
def test_a_crop_is_resized_by_a_tent_and_sees_nothing_outside_itself(data, seed, whole, size):
    top, left, height, width = box = data.draw(boxes(whole))
    picture, programs = noise(seed, whole), program(whole, size, box)
    frame = render(as_planes(picture), programs, size)
    errors = abs(frame - resized(picture[:, top : top + height, left : left + width].astype(float), size))
    assert errors.mean() < 1.5 and errors.max() < 5
    other = noise(seed + 1, whole)
    other[:, top : top + height, left : left + width] = picture[:, top : top + height, left : left + width]
    assert np.array_equal(render(as_planes(other), programs, size), frame)


@given(seeds, sizes, st.sampled_from(COLOURS).flatmap(steps_of))
def test_each_colour_operation_follows_its_definition(seed, size, step):
    size = min(size[0], 12), size[1]
    picture, (op, amount) = noise(seed, size), step
    frame = render(as_planes(picture), program(size, steps=[step]), size)
    # Grey is rounded to a level before it is blended with.
    slack = 0.6 + abs(amount - 1) * (op in (Op.CONTRAST, Op.SATURATION))
    assert abs(frame - coloured(picture, op, amount)).max() <= slack


@given(seeds, sizes, st.floats(-360, 360) | st.floats(-6, 6), st.tuples(*[st.integers(-9, 9)] * 2))
def test_a_warp_takes_the_nearest_sample(seed, size, degrees, shift):
    picture, programs = noise(seed, size), program(size, None, None, [(Op.WARP, 0)], degrees, shift)
    expected, is_clear = warped(picture, programs["cosine"], programs["sine"], shift)
    assert np.array_equal(render(as_planes(picture), programs, size) * is_clear, expected * is_clear)


def test_a_turn_is_anticlockwise_and_a_shift_goes_down_and_right():
    picture = noise(0, (9, 9))
    turned = render(as_planes(picture), program((9, 9), steps=[(Op.WARP, 0)], degrees=90), (9, 9))
    assert np.array_equal(turned, np.rot90(picture, axes=(1, 2)))
    moved = render(as_planes(picture), program((9, 9), steps=[(Op.WARP, 0)], shift=(1, 2)), (9, 9))
    assert np.array_equal(moved, np.pad(picture, ((0, 0), (1, 0), (2, 0)))[:, :9, :9])


def test_steps_run_in_their_order():
    steps = [(Op.HUE, 0.2), (Op.CONTRAST, 1.3), (Op.WARP, 0), (Op.SHARPNESS, 0.3), (Op.BRIGHTNESS, 0.8)]
    picture = noise(0, (30, 50))
    for order in (steps, steps[::-1]):
        programs = program((30, 50), steps=order, shift=(8, 0))
        frame = render(as_planes(picture), programs, (30, 50))
        assert abs(frame - rendered(picture, programs[0], (30, 50))).max() <= 3


@given(st.data(), seeds, sizes, sizes, st.integers(0, 9))
def test_depth_takes_the_nearest_sample_and_no_colour(data, seed, whole, size, padding):
    top, left, height, width = box = data.draw(boxes(whole))
    depth = np.random.default_rng(seed).random((1, *whole), np.float32)
    programs = program(whole, size, box, [(Op.BRIGHTNESS, 2), (Op.WARP, 0)], shift=(1, 0))
    frame = render(as_planes(depth, padding), programs, size, is_float=True)
    rows, columns = ((2 * np.arange(n) + 1) * old // (2 * n) for old, n in zip((height, width), size))
    assert not frame[0, 0].any()
    assert np.array_equal(frame[0, 1:], depth[0, top + rows[:-1, None], left + columns])


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("colorspace", [1, 5, 9])
def test_yuv_is_converted_by_its_matrix_and_range(colorspace, is_full):
    planes, (red, blue) = (
        yuv(0, (33, 67)),
        {1: (0.2126, 0.0722), 5: (0.299, 0.114), 9: (0.2627, 0.0593)}[colorspace],
    )
    y = planes[0] / 255 if is_full else (planes[0] - 16.0) / 219
    u, v = ((p.repeat(2, 0).repeat(2, 1)[:33, :67] - 128.0) / (255 if is_full else 224) for p in planes[1:])
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    expected = (255 * np.array([r, (y - red * r - blue * b) / (1 - red - blue), b])).clip(0, 255)
    frame = render(as_planes(planes, 3, kernel._matrix(colorspace, is_full)), program((33, 67)), (33, 67))
    assert abs(frame - expected).max() <= 3  # It rounds down three times, as FFmpeg does.


@pytest.mark.parametrize("width, shift", [(128, 0), (128, 16), (96, 0)])
def test_a_large_batch_gets_the_same_bytes_whether_or_not_its_rows_are_whole_lines(width, shift, monkeypatch):
    size = (6, width)
    planes, room = noise(0, size), np.zeros(9 << 20, np.uint8)
    block = room[-room.ctypes.data % 64 + shift :]
    for path in kernel.paths():
        monkeypatch.setenv("FRAMEFEED_SIMD", path)
        kernel.render([_job(as_planes(planes), program(size), 0, (*size, 0, 0, *size, 0, 0), block, 1)])
        assert block[planes.size : 2 * planes.size].tobytes() == planes.tobytes()
        block[planes.size : 2 * planes.size] = 0
        assert not room.any()


@given(seeds, sizes, st.integers(0, 5), st.booleans(), st.booleans(), st.booleans())
def test_a_packed_picture_gives_what_its_planes_do(seed, size, padding, is_bgr, is_float, is_last):
    planes, layout = noise(seed, size), ((1, 2, 0, 3), is_float, is_last)
    rows, stride = padded(planes[:: -1 if is_bgr else 1].transpose(1, 2, 0).reshape(size[0], -1), padding)
    found = render(((rows,), (stride,), *size, is_bgr), program(size), size, *layout)
    assert np.array_equal(found, render(as_planes(planes), program(size), size, *layout))


def test_floats_are_the_quotients_by_255():
    levels = np.arange(256, dtype=np.uint8).reshape(1, 4, 64).repeat(3, 0)
    frame = render(as_planes(levels), program((4, 64)), (4, 64), is_float=True)
    assert frame.tobytes() == (levels / np.float32(255)).tobytes()


@given(seeds, sizes, sizes, st.booleans())
def test_shrinking_resizes_each_plane(seed, one, other, is_yuv):
    whole, size = tuple(map(max, one, other)), tuple(map(min, one, other))
    picture = av.VideoFrame(whole[1], whole[0], "yuv420p") if is_yuv else noise(seed, whole)
    views = (lambda frame: list(map(plane_view, frame.planes))) if is_yuv else list
    for view, plane in zip(views(picture), yuv(seed, whole) if is_yuv else ()):
        view[...] = plane
    results = []
    for path in kernel.paths():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FRAMEFEED_SIMD", path)
            results.append([plane.tolist() for plane in views(kernel.shrunk(picture, size))])
    assert all(result == results[0] for result in results)
    for before, after in zip(views(picture), map(np.array, results[0])):
        assert abs(after - resized(before[None].astype(float), after.shape)).max() < 5


@pytest.mark.parametrize(
    "whole, size", [((1, 1 << 16), (3, 5)), ((1 << 16, 1), (5, 3)), ((2, 2), (2, 1 << 16))]
)
def test_the_longest_sides(whole, size):
    steps = [(Op.CONTRAST, 0.5), (Op.SHARPNESS, 2)]
    assert (
        render(as_planes(np.full((3, *whole), 200, np.uint8)), program(whole, size, None, steps), size) == 200
    ).all()


def _job(
    planes=None, programs=None, number=0, layout=(8, 8, 0, 0, 8, 8, False, False), block=None, position=0
):
    block = np.zeros((1, 3, 8, 8), np.uint8) if block is None else block
    programs = program((8, 8)) if programs is None else programs
    return planes or as_planes(noise(0, (8, 8))), programs, number, layout, block, position


def _changed(field, value):
    programs = program((8, 8))
    programs[field] = value
    return _job(programs=programs)


_BUFFERS = (bytes(64),) * 3
UNSOUND = {
    "short plane": _job(((bytes(64), bytes(63), bytes(64)), (8, 8, 8), 8, 8, None)),
    "short chroma": _job(
        ((bytes(81), bytes(24), bytes(25)), (9, 5, 5), 9, 9, (0,) * 6), program((9, 9), (8, 8))
    ),
    **{f"stride {n}": _job((_BUFFERS, (8, 8, n), 8, 8, None)) for n in (7, 9, 0, -8, 1 << 62)},
    **{f"height {n}": _job((_BUFFERS, (8, 8, 8), n, 8, None)) for n in (0, -1, 9, 1 << 30)},
    "two planes": _job((_BUFFERS[:2], (8, 8), 8, 8, None)),
    "short packed rows": _job(((bytes(191),), (24,), 8, 8, False)),
    "three packed buffers": _job((_BUFFERS, (8, 8, 8), 8, 8, True)),
    "packed and resized": _job(((bytes(243),), (27,), 9, 9, False), program((9, 9), (8, 8))),
    "depth as bytes": _job(((bytes(256),), (32,), 8, 8, None)),
    **{f"program {n}": _job(number=n) for n in (-1, 1)},
    **{f"position {n}": _job(position=n) for n in (-1, 1, 1 << 60)},
    "picture past its frame": _job(layout=(8, 8, 1, 0, 8, 8, False, False)),
    "picture before its frame": _job(layout=(8, 8, 0, -1, 8, 8, False, False)),
    "floats in bytes": _job(layout=(8, 8, 0, 0, 8, 8, True, False)),
    "unaligned floats": _job(layout=(8, 8, 0, 0, 8, 8, True, False), block=np.zeros(769, np.uint8)[1:]),
    "read-only block": _job(block=bytes(192)),
    "strided block": _job(block=np.zeros(384, np.uint8)[::2]),
    **{f"{field} nan": _changed(field, np.nan) for field in program((8, 8)).dtype.names},
    **{f"{field} huge": _changed(field, 1e9) for field in program((8, 8)).dtype.names},
    "crop past the edge": _changed("begin", 1),
    "empty crop": _changed("length", 0),
    "no job": "job",
}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_job_is_refused_before_any_is_done(name):
    worker, sound = _kernel.worker("portable"), _job()
    with pytest.raises((ValueError, BufferError)):
        _kernel.render(worker, (sound, UNSOUND[name]))
    assert not sound[4].any()
    _kernel.render(worker, (sound,))
    assert np.array_equal(sound[4][0], noise(0, (8, 8)))
