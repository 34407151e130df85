import re
from pathlib import Path

from support.tables import to_lance, to_paimon


def test_the_examples_run(painted, tmp_path, monkeypatch):
    to_lance(painted, tmp_path / "my_lance_dataset")
    to_paimon(painted, tmp_path / "warehouse", "arm", tag_name="v1")
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs/tables.md").read_text(), {}
    exec("\n".join(re.findall(r"^```py\n(.*?)^```", page, re.M | re.S)), names)
    assert names["batch"]["action"].shape == (8, 16, 3) and len(names["by_folder"]) == 50
