"""Lance and Paimon tables in a mixture's file, and its `meta` as lerobot reads it."""

from lerobot.utils.feature_utils import dataset_to_policy_features

import framefeed as ff
from support.datasets import make_dataset
from support.mixtures import checked_pass, make_other
from support.tables import to_lance, to_paimon

FILE = """
return_uint8 = true
[[source]]
paimon = "warehouse/default.db/set"
[[source]]
lerobot = "lance"
cameras = {cam = "top"}
"""


def test_tables_are_mixed_and_give_a_policy_its_features(tmp_path):
    to_paimon(make_dataset(tmp_path / "first", videos=("cam", "wrist")), tmp_path / "warehouse")
    to_lance(make_other(tmp_path / "second"), tmp_path / "lance")
    (tmp_path / "mix.toml").write_text(FILE)
    mixture = ff.Mixture.from_file(tmp_path / "mix.toml", cache="71MiB")
    samples = checked_pass(mixture.to_dataloader(16, True))
    assert sorted(samples) == [(0, n) for n in range(50)] + [(1, n) for n in range(30)]
    assert mixture.counters.bytes_read > 0 and mixture.compute_stats()["action"]["max"][4] == 1033
    for each in (mixture, ff.Mixture([mixture], channels_last=True)):
        shapes = {key: f.shape for key, f in dataset_to_policy_features(each.meta.features).items()}
        assert shapes == {"observation.state": (3,), "action": (5,), "cam": (3, 64, 96), "wrist": (3, 64, 96)}
