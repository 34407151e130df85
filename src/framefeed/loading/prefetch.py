"""Batches prepared ahead of the trainer, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from framefeed.loading.batch import PendingBatch

T = TypeVar("T")

_REMOTE_BATCHES = 8
_REMOTE_SAMPLES = 64
_REMOTE_PLANNERS = 4


class Lookahead(NamedTuple):
    batches: int
    planners: int
    """With one, batches are planned in order."""


def lookahead(batch_size: int, is_remote: bool) -> Lookahead:
    """Planning a remote batch waits for the indexes of its new files, so several are planned at once."""
    if not is_remote:
        return Lookahead(1, 1)
    return Lookahead(max(_REMOTE_BATCHES, _REMOTE_SAMPLES // batch_size), _REMOTE_PLANNERS)


def prefetched(
    plan: Callable[[T], PendingBatch],
    batches: Iterable[T],
    decode_ahead: int,
    plan_ahead: Lookahead,
    interrupt: Callable[[], None],
) -> Generator[Any, None, None]:
    """Yield each batch finished, in order. Closing the generator leaves nothing running.

    Planning, which also sets slow storage reading, runs `plan_ahead` of the decoding. One thread starts
    each batch as soon as it is planned and within `decode_ahead` of the trainer.
    `batches` is advanced on the caller's thread, so a sampler draws its random numbers repeatably.
    `interrupt` makes a waiting `plan` return.
    """
    source = iter(batches)
    planned: deque[Future[PendingBatch]] = deque()
    started: deque[Future[PendingBatch]] = deque()
    planner = ThreadPoolExecutor(plan_ahead.planners, "framefeed-plan")
    starter = ThreadPoolExecutor(1, "framefeed-start")

    def top_up() -> None:
        room = decode_ahead + plan_ahead.batches - len(planned) - len(started)
        planned.extend(planner.submit(plan, batch) for batch in islice(source, room))
        while planned and len(started) < decode_ahead:
            started.append(starter.submit(_start, planned.popleft()))

    def finish_next() -> Any:
        batch = started[0].result().finish()
        started.popleft()
        top_up()
        if started and started[0].done() and not started[0].exception():
            started[0].result().start()
        return batch

    try:
        top_up()
        while started:
            yield finish_next()  # No local name: the trainer alone decides when the memory is free.
    finally:
        planner.shutdown(wait=False, cancel_futures=True)
        starter.shutdown(wait=False, cancel_futures=True)
        interrupt()
        planner.shutdown()
        starter.shutdown()
        interrupt()
        for future in (*started, *planned):
            if not future.cancelled() and not future.exception():
                future.result().cancel()


def _start(planned: Future[PendingBatch]) -> PendingBatch:
    batch = planned.result()
    batch.start(is_next=False)
    return batch
