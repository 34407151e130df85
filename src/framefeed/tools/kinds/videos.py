"""A folder of videos. Each is an episode, and is opened alone, so that a bad one does not hide the others."""

from typing import Any

from framefeed.dataset.dataset import Dataset, chosen_cameras
from framefeed.errors import BadValueError, counted, errors_at
from framefeed.formats.clips.dataset import ClipDataset
from framefeed.formats.clips.listing import Listing, name_of
from framefeed.tools.kinds.files import rate_of
from framefeed.tools.kinds.samples import PLAIN
from framefeed.tools.reels import video_reel
from framefeed.tools.subject import VIDEO_CAMERA, Footage, Reading, Scene, Trainable, spread
from framefeed.video.indexes import open_stream
from framefeed.video.stream import FileStream
from framefeed.video.video import Video


class VideosSubject(Trainable):
    kind, noun = "videos", "folder of videos"

    def __init__(self, location: str, listing: Listing, reading: Reading) -> None:
        super().__init__(listing.name, reading)
        self.cameras = chosen_cameras(reading.cameras, [VIDEO_CAMERA], self.name)
        self.refuse_lerobots_options()
        self._location, self._listing = location, listing
        self.names = list(map(name_of, listing.locations))
        """By `video_index`."""

    def stream(self, number: int) -> FileStream:
        with errors_at(number):
            return open_stream(self._listing.open(number), None)

    @property
    def colour_cameras(self) -> list[str]:
        return self.cameras

    def dataset(self, window: int, actions: int, **options: Any) -> Dataset:
        return ClipDataset(self._location, window, **(PLAIN | self.reading.options | options))

    def facts(self) -> dict[str, Any]:
        return {"videos": len(self.names)}

    def headline(self) -> str:
        return counted(len(self.names), "video")

    def footage(self, camera: str, most_files: int | None) -> Footage:
        streams = list(map(self.stream, spread(len(self.names), most_files).tolist()))
        frames = sum(map(len, streams)) if len(streams) == len(self.names) else None
        rates = set(map(rate_of, streams))
        return Footage(frames, rates.pop() if len(rates) == 1 else None, len(self.names), iter(streams))

    def scene(self, episode: int | None) -> Scene:
        if not 0 <= (number := episode or 0) < len(self.names):
            raise BadValueError(f"{self.name} has no video {number}. It has 0 to {len(self.names) - 1}.")
        video = Video._of_stream(self.stream(number), self.engine)
        title = f"video {number}, {counted(len(video), 'frame')}: {self.names[number]}"
        return Scene([video_reel(VIDEO_CAMERA, video)], number, [title.replace(f"{self.name}/", "")])
