"""Recordings in buckets and behind HTTP."""

# ruff: noqa: F811

import pytest

import framefeed as ff
from framefeed.formats.ros import container
from framefeed.storage.remote import RemoteFile
from support.media import painted_numbers
from support.recordings import CAMERA, numbers, painted_packets, video_messages, write_recording
from support.remote import isolated, serve  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """1,200 frames in 12 MB. Frame n is painted n % 60, and is padded with a filler unit."""
    folder = tmp_path_factory.mktemp("remote")
    packets = [(n, data + b"\0\0\1\x0c" + b"\xff" * 10_000 + b"\x80") for n, data in painted_packets()]
    write_recording(folder / "run.mcap", video_messages(packets * 20), compression="none", chunk_size=1 << 19)
    return folder


@pytest.mark.parametrize("service", ["http", "s3"])
def test_only_the_indexes_and_the_needed_chunks_are_fetched(folder, serve, service):
    served = serve(service, folder)
    episode = ff.Episode(served.url("run.mcap"), storage_options=served.options)
    assert len(episode.timestamps()) == 1200
    assert episode.counters.bytes_read < 0.02 * (folder / "run.mcap").stat().st_size
    assert numbers(episode.frames_at_indices(CAMERA, [1000, 7])) == [40, 7]
    assert episode.counters.bytes_read < 2 << 20


def test_a_dataset(folder, serve):
    served = serve("s3", folder)
    dataset = ff.RecordingDataset(
        served.url("run.mcap"), 10, storage_options=served.options, array_type="numpy"
    )
    assert [painted_numbers(item[CAMERA]) for item in dataset[::99]] == [0, 57, 54, 51, 48]


def test_a_dataset_announces_each_chunk_once_before_it_decodes(folder, serve, monkeypatch, in_process):
    served = serve("http", folder)
    dataset = ff.RecordingDataset(
        served.url("run.mcap"), 10, storage_options=served.options, array_type="numpy"
    )
    monkeypatch.setattr(container, "_chunks", container.ProcessLocal(container._chunks._factory))
    monkeypatch.setattr(RemoteFile, "read", None)
    opened = dataset.counters.bytes_read
    shown = [n for batch in dataset.to_dataloader(400) for n in painted_numbers(batch[CAMERA])]
    assert shown == [3 * n % 60 for n in range(400)]
    assert dataset.counters.bytes_read - opened < (folder / "run.mcap").stat().st_size
