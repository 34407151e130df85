"""Wrong kinds of argument to the GOP group functions."""

from dataclasses import replace

import pytest

import framefeed as ff
from support.media import write_video


def test_wrong_kinds_and_missing_requests_are_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", 4)
    groups, decoder = ff.gop_groups([(path, [1]), (path, [3])]), ff.Decoder()
    decoded = decoder.decode_groups(groups)
    assert [frames.indices[0] for frames in ff.scatter(iter(groups), iter(decoded))] == [1, 3]
    for call, message in (
        (lambda: ff.gop_groups(None), "pairs"),
        (lambda: decoder.decode_groups(groups[0]), "list of GopGroup"),
        (lambda: decoder.decode_groups([groups[0].gop_data]), "list of GopGroup"),
        (lambda: decoder.decode_groups([replace(groups[0], frame_ids=[1.7])]), "whole number"),
        (lambda: ff.scatter(groups, [frames.data for frames in decoded]), "list of Frames"),
        (lambda: ff.scatter(groups[1:], decoded[1:]), "no group of request 0"),
    ):
        with pytest.raises(ff.FramefeedError, match=message):
            call()


def test_a_request_without_its_last_group_is_refused(tmp_path):
    groups = ff.gop_groups([(write_video(tmp_path / "a.mp4", 24), [1, 20])])
    with pytest.raises(ValueError, match="groups are missing"):
        ff.scatter(groups[:1], ff.Decoder().decode_groups(groups[:1]))
