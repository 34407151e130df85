"""Batches prepared ahead of the trainer, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from framefeed.loading.batch import PendingBatch

T = TypeVar("T")


def prefetched(
    plan: Callable[[T], PendingBatch],
    batches: Iterable[T],
    decode_ahead: int,
    plan_ahead: int,
    interrupt: Callable[[], None],
) -> Generator[Any, None, None]:
    """Yield each batch finished, in order. Closing the generator leaves nothing running.

    One thread plans, which also sets slow storage reading, up to `plan_ahead` batches ahead of the
    decoding. Another starts each batch as soon as it is planned and within `decode_ahead` of the trainer.
    `batches` is advanced on the caller's thread, so a sampler draws its random numbers repeatably.
    `interrupt` makes a waiting `plan` return.
    """
    source = iter(batches)
    planned: deque[Future[PendingBatch]] = deque()
    started: deque[Future[PendingBatch]] = deque()
    planner = ThreadPoolExecutor(1, "framefeed-plan")
    starter = ThreadPoolExecutor(1, "framefeed-start")

    def top_up() -> None:
        room = decode_ahead + plan_ahead - len(planned) - len(started)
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
