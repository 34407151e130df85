"""Files and recordings read the same packets alike."""

from dataclasses import replace

import pytest

from framefeed.codecs.bitstream import START_CODE
from framefeed.codecs.headers import Role, header_reader, packet_headers
from framefeed.codecs.stream import CodecConfig
from support.streams import assert_exact, encode, mux, units


def with_recovery_points(bits):
    """Open GOPs, whose recovery points have this recovery_frame_cnt and exact_match_flag."""
    sei = b"\6\6\1" + bytes([int(f"{bits}0001".ljust(8, "0"), 2)]) + b"\x80"
    return [
        replace(packet, data=b"".join(START_CODE + (sei if u[:2] == sei[:2] else u) for u in units(packet)))
        for packet in encode("h264", b_frames=2, open_gop=True)
    ]


@pytest.mark.parametrize(("bits", "is_key"), [("11", True), ("10", False), ("0101", False)])
def test_only_an_exact_recovery_after_no_frames_is_a_keyframe(bits, is_key):
    packets, reader = with_recovery_points(bits), header_reader(CodecConfig("h264"))
    flagged = [n for n, packet in enumerate(packets) if packet.is_key]
    in_order = [reader.read(packet.data)[0] for packet in packets]
    alone = [packet_headers("h264", packet.data)[0].role for packet in packets]
    assert len(flagged) == 3
    for roles in (in_order, alone):
        assert [n for n, role in enumerate(roles) if role <= Role.OPEN_KEY] == (flagged if is_key else [0])


def test_a_file_with_inexact_recovery_points_equals_a_decode_from_its_start(tmp_path):
    assert_exact(mux(tmp_path / "a.mp4", "h264", with_recovery_points("10")))
