"""This code gives what the latest release gives, on the same files and with the same libraries.

The probes keep to sound, ordinary inputs. A result of theirs that is corrected on purpose goes in
`CORRECTED`, and in the changelog.
"""

import json
import re
from pathlib import Path

import pytest

import framefeed as ff
from support import probes
from support.probes import differences, observe

RECORD = Path(__file__).parents[1] / "stored/results_0cc1f62.json"
CORRECTED = {
    # The release declared the stored size of clips that were resized.
    (probes.pixels, "clips"): r"/(smaller|larger uint8|letterbox|top left)/features/\[video\]/\[shape\]",
}
PATHS = [
    *("v3.0", "v2.1", "images", "depth", "bag", "bag/bag_0.mcap", "clips", "clips/a.mp4", "mix.toml"),
    *("clips.toml", "bad/missing video", "bad/missing rows", "bad/short video", "bad/narrow column"),
    *("bad/not a video", "bad/wrong total", "bad/cut.mcap", "bad/absent source.toml", "absent"),
]
# These read the same rows in the same order as "v3.0".
SAME_ORDER = ("v2.1", "images", "depth", "depth v2.1", "renamed")
ORDERED = [source for source in probes.SOURCES if source not in SAME_ORDER]


@pytest.mark.parametrize("source", probes.SOURCES)
@pytest.mark.parametrize("probe", [each for each in probes.SOURCE_PROBES if each is not probes.orders])
def test_a_source_is_unchanged(changes, sources, probe, source):
    found, corrected = changes(probe, sources, source), CORRECTED.get((probe, source))
    assert [each for each in found if not (corrected and re.match(corrected, each))] == []


def test_batches_from_helpers_are_unchanged(changes, sources):
    assert changes(probes.through_helpers, sources, "weighted") == []


@pytest.mark.parametrize("source", ["v2.1", "depth", "clips", "weighted"])
def test_tensors_are_unchanged(changes, sources, torch, source):
    assert changes(probes.tensors, sources, source) == []


def test_signatures_have_only_grown(changes):
    assert changes(probes.signatures) == []


@pytest.mark.parametrize("path", PATHS)
def test_the_json_of_info_and_check_is_unchanged(changes, sources, path):
    assert changes(probes.commands, sources, path) == []


def recorded_probes(sources):
    """Those whose results depend on no library's version, by their names in the record."""
    orders = {f"orders of {source}": (probes.orders, sources, source) for source in ORDERED}
    return orders | {"draws": (probes.lossless_draws, sources), "errors": (probes.errors, sources)}


@pytest.mark.parametrize("name", recorded_probes(None))
def test_orders_states_draws_and_errors_are_as_recorded(sources, name):
    recorded = json.loads(RECORD.read_text())[name]
    assert differences(recorded, observe(*recorded_probes(sources)[name])) == []


def test_the_record_is_what_the_release_gives(latest_release, sources, tmp_path):
    given = {name: latest_release(observe, *call) for name, call in recorded_probes(sources).items()}
    (tmp_path / RECORD.name).write_text(json.dumps(given, indent=1) + "\n")
    assert given == json.loads(RECORD.read_text()), f"If a probe has changed, copy {tmp_path / RECORD.name}."
    assert "no error" not in given["errors"].values()


def _with_options(**extra):
    """A `LeRobotDataset` that is always given these options."""

    class Altered(ff.LeRobotDataset):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options | extra)

    return Altered


class _KeysReversed(ff.LeRobotDataset):
    def __getitem__(self, index):
        return dict(reversed(super().__getitem__(index).items()))


class _OtherSeed(ff.LeRobotDataset):
    def to_dataloader(self, *arguments, seed=0, **options):
        return super().to_dataloader(*arguments, seed=seed + 1, **options)


class _OtherEpoch(ff.LeRobotDataset):
    def set_epoch(self, epoch):
        super().set_epoch(epoch + 1)


def _one_level_off(window):
    window[..., 0, 0, :1] += 1
    return window


@pytest.mark.parametrize(
    ("probe", "altered", "noticed"),
    [
        (probes.items, _KeysReversed, "/one/keys"),
        (probes.pixels, _with_options(image_transforms=_one_level_off), "/uint8/items"),
        (probes.draws, _OtherEpoch, "/epoch 3"),
        (probes.orders, _OtherSeed, "/shuffled"),
        (probes.meta, _with_options(image_size=(64, 98)), "/features"),
        (probes.statistics, _with_options(episodes=[0, 1]), "/whole"),
        (probes.attributes, _with_options(tolerance_s=2e-4), "/whole/tolerance_s"),
    ],
)
def test_each_probe_of_a_source_notices_a_change(changes, sources, monkeypatch, probe, altered, noticed):
    monkeypatch.setattr(ff, "LeRobotDataset", altered)
    assert any(each.startswith(noticed) for each in changes(probe, sources, "v3.0"))


def test_the_other_probes_notice_a_change(changes, sources, monkeypatch):
    monkeypatch.setattr(ff, "scatter", lambda decoded, groups: None)
    assert any(each.startswith("/scatter()/position 0") for each in changes(probes.signatures))
    monkeypatch.setattr(ff, "Video", open)
    assert any(each.startswith("/video: absent") for each in changes(probes.errors, sources))
    dumps = json.dumps
    monkeypatch.setattr(json, "dumps", lambda value, **options: dumps(value, **options | {"sort_keys": True}))
    assert any(each.startswith("/check/bytes") for each in changes(probes.commands, sources, "v3.0"))
