"""The order of samples: a pure function of the seed, the epoch and the world size."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from framefeed.arguments import IntArray, number_in_environment


def rank_and_world_size() -> tuple[int, int]:
    """From the process group if there is one, and else from the variables that torchrun sets."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return number_in_environment("RANK", 0), number_in_environment("WORLD_SIZE", 1)
    return 0, 1


@dataclass(frozen=True)
class Order:
    """All that decides which samples form which batch. Saved loader states rest on it never changing."""

    samples: int
    batch_size: int
    drop_last: bool
    shuffle: bool | str
    seed: int
    world_size: int
    block_size: int
    pool_blocks: int

    def batch_count(self) -> int:
        """The same for every rank."""
        if self.drop_last:
            return self.samples // self.world_size // self.batch_size
        return -(-self.samples // (self.world_size * self.batch_size))

    def of_rank(self, rank: int, epoch: int, episode_edges: IntArray) -> tuple[IntArray, IntArray]:
        """A rank's samples in order, and for a block shuffle the block of each."""
        random = self._random(epoch, 0)
        if self.shuffle == "blocks":
            return self._by_blocks(rank, epoch, episode_edges, random)
        order = random.permutation(self.samples) if self.shuffle else np.arange(self.samples)
        return order[rank % self.samples :: self.world_size], order[:0]

    def batches(self, count: int) -> Iterator[slice]:
        """Where each batch lies in a rank's `count` samples.

        A rank that is one sample short of a last batch takes it from the batch before. Only where that
        has none to spare is a sample repeated.
        """
        total, size = self.batch_count(), self.batch_size
        edges = np.minimum(np.arange(total + 1) * size, count)
        if total and edges[-2] == count:
            edges[-2] -= 1
        for begin, end in pairwise(edges.tolist()):
            yield slice(begin, max(end, begin + 1))

    def _random(self, epoch: int, stream: int) -> np.random.RandomState:
        # NumPy keeps RandomState's sequences the same in every version, unlike Generator's.
        return np.random.RandomState([*divmod(self.seed % (1 << 64), 1 << 32), epoch, stream])

    def _by_blocks(
        self, rank: int, epoch: int, episode_edges: IntArray, random: np.random.RandomState
    ) -> tuple[IntArray, IntArray]:
        """Shuffled blocks of consecutive samples are laid end to end, and cut into one lane for each place
        in the pool. Each round takes one random sample from the current block of every lane."""
        firsts = np.concatenate(
            [np.arange(a, b, self.block_size) for a, b in pairwise(episode_edges.tolist())]
        )
        lengths = np.diff(firsts, append=self.samples)
        shuffled = random.permutation(len(firsts))
        firsts, lengths = firsts[shuffled], lengths[shuffled]
        rows = np.repeat(firsts - (lengths.cumsum() - lengths), lengths) + np.arange(self.samples)
        blocks = np.repeat(shuffled, lengths)
        begin = rank * self.samples // self.world_size
        mine = slice(begin, max(begin + 1, (rank + 1) * self.samples // self.world_size))
        rows, blocks = rows[mine], blocks[mine]

        random, count = self._random(epoch, 1 + rank), len(rows)
        lanes = np.arange(count) * self.pool_blocks // count
        # A block that is cut between two lanes becomes two blocks.
        blocks = np.cumsum((np.diff(blocks, prepend=-1) != 0) | (np.diff(lanes, prepend=-1) != 0))
        rows = rows[np.argsort(blocks + random.random_sample(count) / 2, kind="stable")]
        rounds = np.arange(count) - lanes.searchsorted(lanes)
        drawn = np.argsort(rounds + random.random_sample(count) / 2, kind="stable")
        return rows[drawn], blocks[drawn]
