"""A server's answers that all the helpers of one dataset need, such as files' heads, footers and indexes.

One helper asks the server, and the others take its answer. Packets do not come this way, since only one
batch needs each.
"""

import pickle
from collections.abc import Callable
from contextvars import ContextVar

from framefeed.storage.records import Records
from framefeed.storage.retry import Response

IS_COPY = "is copy"
"""A header that marks another process's answer. No server can send this name."""
_EXPECTED_BYTES, _EXPECTED_COUNT = 1 << 27, 1 << 16
_MAX_ANSWER_BYTES = 1 << 23
_PATIENCE_S = 5.0


class SharedAnswers:
    """Thread-safe. It shares nothing until `begin` is called."""

    def __init__(self) -> None:
        self._records: Records | None = None

    def begin(self, subject: str, label: str) -> None:
        """Share with the processes that give the same `subject`. `label` is what messages call it."""
        self._records = self._records or Records(
            subject, _EXPECTED_BYTES, _EXPECTED_COUNT, label, on_disk=True
        )

    def answer(self, address: str, begin: int, end: int, ask: Callable[[], Response]) -> Response:
        if (records := self._records) is None or end - begin > _MAX_ANSWER_BYTES:
            return ask()
        with records.turn_to_make(key := f"{address} {begin} {end}", _PATIENCE_S) as record:
            if record:
                headers, body = pickle.loads(record.data.data)
                return Response(206, headers | {IS_COPY: ""}, body)
            if (response := ask()).status == 206:
                records.offer(key, [pickle.dumps((dict(response.headers), bytes(response.body)))])
            return response


answers_of_unpickled: ContextVar[SharedAnswers | None] = ContextVar("answers_of_unpickled", default=None)
"""A helper sets it while it unpickles a dataset, whose remote files and folders then keep it."""
is_for_helpers = ContextVar("is_for_helpers", default=False)
"""The trainer sets it while it pickles a dataset for its helpers. No one else sees that pickle."""
