import time

import pytest

from framefeed.pixels.output import ArrayOutput
from support.media import write_video


def bench(run, source, *flags):
    done = run("bench", source, "--seconds=0.02", "--batch-size=4", "--no-compare", "--json", *flags)
    assert done.status == 0, done.err
    report = done.json
    assert min(report[key] for key in ("samples_per_s", "peak_memory_bytes", "packets_per_sample")) > 0
    assert list(report["stage_ms_per_batch"]) == ["index", "plan", "fetch", "decode", "deliver"]
    assert min(report["stage_ms_per_batch"].values()) > 0
    assert report["best_setting"] in (None, max(report["trials"], key=lambda each: each["gain"])["setting"])
    return report


def test_a_dataset(run, painted):
    report = bench(run, painted, "--batch-size=50", "--window=2")
    assert report["packets_per_sample"] == 2  # A batch of every sample decodes each camera's frames once.
    settings = [trial["setting"] for trial in report["trials"]]
    assert settings == ['cache="auto"', 'look_ahead="auto"', 'shuffle="blocks"']


def test_look_ahead_is_advised_a_tenth_of_a_large_dataset(run, painted, monkeypatch):
    monkeypatch.setattr("framefeed.tools.workloads.AUTO_BYTES", 1000)
    trial = bench(run, painted)["trials"][1]
    assert trial["setting"] == 'look_ahead="90.0 KiB"' and "holds 10% of the frames" in trial["price"]


def test_a_cache_that_holds_part_is_called_an_estimate(run, painted, monkeypatch):
    monkeypatch.setattr("framefeed.tools.workloads.available_memory", lambda: 50 * 2 * 64 * 96 * 3 // 2)
    assert "holds 50% of the frames; estimated" in bench(run, painted)["trials"][0]["price"]


@pytest.mark.parametrize("name", ["clip", "recording"])
def test_videos_and_recordings(run, request, name):
    assert len(bench(run, request.getfixturevalue(name), "--image-size=32x32")["trials"]) == 1


def test_the_report_in_words(run, painted):
    out = run("bench", painted, "--seconds=0.01", "--camera=cam").out
    assert all(
        words in out for words in ("samples/s", "First batch", "Peak memory", "decode", "not measured")
    )


def test_augmentation_is_measured_and_blamed_when_it_is_slowest(run, painted, monkeypatch):
    skipped_s, put = [0.0], ArrayOutput.put

    def slow_put(*arguments):
        skipped_s[0] += 1000
        put(*arguments)

    monkeypatch.setattr(ArrayOutput, "put", slow_put)
    monkeypatch.setattr("framefeed.tools.bench.perf_counter", lambda: time.perf_counter() + skipped_s[0])
    assert not bench(run, painted)["transforms_are_slowest"]
    report = bench(run, painted, "--augment", "--image-size=64x64", "--camera=cam")
    assert (report["augment"], report["transforms_are_slowest"]) == ("lerobot", True)


def test_smaller_pictures_are_tried_only_where_they_are_large(run, clip, tmp_path):
    large = write_video(tmp_path / "videos/large.mp4", 4, size=(240, 320))
    for source, is_tried in ((large, True), (large.parent, True), (clip, False)):
        trials = run("bench", source, "--seconds=0.01", "--batch-size=2", "--json").json["trials"]
        assert ("image_size=(224, 224)" in [each["setting"] for each in trials]) is is_tried
