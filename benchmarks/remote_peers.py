"""lerobot's two readers of object storage. Each opens in a `Contender`, and leaves a loader in its state."""

import multiprocessing
import warnings
from itertools import islice

from lerobot.datasets import LeRobotDataset, StreamingLeRobotDataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import inputs
from datasets_speed import BATCH, Batches, options_of

warnings.simplefilter("ignore")


def _workers(count):
    if not count:
        return {}
    # Neither Lance nor s3fs survives a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", __name__, "lancedb", "s3fs", "torchcodec.decoders"])
    return {"num_workers": count, "persistent_workers": True, "multiprocessing_context": context}


def lance(workload, workers):
    dataset = LeRobotDataset("bench/g1", "s3://g1-lance", **options_of(workload))
    batches = Batches()
    return {"batches": batches, "loader": DataLoader(dataset, batch_sampler=batches, **_workers(workers))}


class Pass(IterableDataset):
    """So many batches of a stream that stays open from one pass to the next, as it would in training.

    Opening it for each pass would charge the fetching of whole episodes to a few hundred samples.
    """

    def __init__(self, stream, batches):
        self.stream, self.batches, self.items = stream, batches, None

    def __iter__(self):
        worker = get_worker_info()
        mine = range(worker.id, self.batches, worker.num_workers) if worker else range(self.batches)
        self.items = self.items or iter(self.stream)
        return islice(self.items, len(mine) * BATCH)


def streaming(workload, workers, decode_threads):
    """It chooses its own samples, and reads `meta/` from a local folder."""
    stream = StreamingLeRobotDataset(
        "bench/g1",
        inputs.dataset("g1"),
        data_root="s3://g1-mp4",
        repeat=True,
        decode_threads=decode_threads,
        **options_of(workload),
    )
    return {"batches": [], "loader": DataLoader(Pass(stream, workload.batches), BATCH, **_workers(workers))}
