import json
from types import SimpleNamespace

import pytest

from framefeed.cli.app import main
from support.media import write_video


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("FRAMEFEED_CACHE_HOME", str(tmp_path / "home"))

    def run(*arguments):
        capsys.readouterr()
        status = main([str(each) for each in arguments])
        out, err = capsys.readouterr()
        report = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=status, out=out, err=err, json=report)

    return run


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", 60, gop=12)


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """/front has 60 frames at 30 fps. /side has 27 at 15 fps, and its first 9 lack their keyframe."""
    from support.recordings import by_time, painted_packets, video_messages, write_recording

    front = video_messages(painted_packets(60), topic="/front")
    side = video_messages(painted_packets(30)[3:], topic="/side", fps=15)
    return write_recording(tmp_path_factory.mktemp("recording") / "run.mcap", by_time(front, side))
