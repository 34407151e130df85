import json

from framefeed.cli.app import main


def test_bench_compares_with_lerobot(language, capsys):
    flags = ["--seconds=0.2", "--batch-size=4", "--window=2", "--image-size=32x32", "--json"]
    assert main(["bench", str(language), *flags]) == 0
    peer = json.loads(capsys.readouterr().out)["lerobot"]
    assert peer.get("samples_per_s", 0) > 0, peer


def test_bench_gives_lerobot_the_same_transforms(language, capsys):
    assert main(["bench", str(language), "--seconds=0.2", "--batch-size=4", "--augment=groot", "--json"]) == 0
    peer = json.loads(capsys.readouterr().out)["lerobot"]
    assert 0 < peer.get("transforms_share", 0) < 1, peer
