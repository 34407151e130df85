"""A helper's main program: it runs readers for its parent, and ends with it."""

import gc
import os
import socket
import threading
import time
import warnings
import weakref
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from framefeed.counters import Counters
from framefeed.engine.engine import Engine
from framefeed.errors import portable
from framefeed.executor import call, outermost_scope, share_claims
from framefeed.loader.batch import OutputSpec
from framefeed.loader.helpers.transport import BufferLender, Channel, Pickled
from framefeed.loader.reader import WAITERS, BatchReader
from framefeed.samples.samples import Samples
from framefeed.storage.shared_answers import SharedAnswers, answers_of_unpickled

_TICK_S = 0.1
_TICKS_A_COLLECTION = 10
_NOTHING = Counters()


class _Server:
    """Its public methods are the calls. One that gives a future is answered when that is settled."""

    def __init__(self, channel: Channel, ledger: int) -> None:
        self._channel = channel
        self._lender = BufferLender(
            ledger, lambda number, size, file: channel.send("buffer", number, size, descriptor=file)
        )
        self._sources: dict[int, tuple[Samples, Counters, SharedAnswers]] = {}
        self._readers: dict[int, BatchReader] = {}
        self._tokens: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The source of each reader's scope."""
        self._forgotten = weakref.WeakSet[Samples]()
        """An error leaves cycles that hold a dataset and its cache, and an idle helper never collects."""
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=UserWarning)
        warnings.filterwarnings("always", category=RuntimeWarning)
        warnings.showwarning = self._warn

    def _warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        scope = outermost_scope()
        self._channel.send("warning", scope and self._tokens.get(scope), message)

    def _serve(self) -> None:
        while True:
            self._handle(*self._channel.receive())

    def _handle(self, ticket: int | None, method: str, *arguments: Any) -> None:
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:
            result = Future()
            result.set_exception(error)
        if ticket is not None and isinstance(result, Future):
            result.add_done_callback(partial(self._answer, ticket))
        elif ticket is not None:
            self._send(ticket, result, None)

    def _answer(self, ticket: int, future: Future[Any]) -> None:
        error = future.exception()
        self._send(ticket, None if error else future.result(), error)

    def _send(self, ticket: int, value: Any, error: BaseException | None) -> None:
        try:
            packed = self._lender.pack((value, error and portable(error)))
        except Exception as failure:
            packed = self._lender.pack((None, portable(failure)))
        busy = [(token, each) for token, (_, each, _) in self._sources.copy().items() if each != _NOTHING]
        counts = {token: counters._take() for token, counters in busy}
        self._channel.send("answer", ticket, packed, counts)

    def _watch(self, parent: int) -> None:
        """The channel ends with the parent too, unless a child that it forked in C still holds its end."""
        ticks = count()
        while os.getppid() == parent:
            time.sleep(_TICK_S)
            if next(ticks) % _TICKS_A_COLLECTION == 0 and self._forgotten:
                gc.collect()
            self._lender.collect()
            if not self._sources:
                self._lender.clear()
        os._exit(0)

    def learn(self, token: int, description: Pickled, environment: dict[bytes, bytes]) -> None:
        descriptor = self._channel.descriptors.popleft() if description.places else None
        _adopt(environment)
        outer = answers_of_unpickled.set(answers := SharedAnswers())
        try:
            samples, counters = description.load(descriptor)
        finally:
            answers_of_unpickled.reset(outer)
        counters._take()  # These are the parent's.
        self._sources[token] = samples, counters, answers

    def forget(self, token: int) -> None:
        if source := self._sources.pop(token, None):
            self._forgotten.add(source[0])

    def open(
        self,
        reader: int,
        token: int,
        threads: int,
        is_alone: bool,
        spec: OutputSpec,
        environment: dict[bytes, bytes],
    ) -> None:
        _adopt(environment)
        samples, counters, answers = self._sources[token]
        if not is_alone:
            answers.begin(f"answers {token}", samples.source.name)
        self._readers[reader] = BatchReader(samples, Engine(threads, counters, outputs=self._lender), spec)
        self._tokens[self._readers[reader].scope] = token

    def ask(self, reader: int, method: str, *arguments: Any) -> Any:
        return getattr(self._readers[reader], method)(*arguments)

    def close(self, reader: int) -> Future[None] | None:
        if not (closing := self._readers.pop(reader, None)):  # Ctrl-C can make the parent ask twice.
            return None
        closing.cancel()
        return call(WAITERS, closing.close).future


def _adopt(environment: dict[bytes, bytes]) -> None:
    """The parent's variables. Its working folder comes under the empty name."""
    with suppress(OSError):
        os.chdir(environment.pop(b""))
    for name in os.environb.keys() - environment.keys():
        del os.environb[name]
    os.environb.update(item for item in environment.items() if os.environb.get(item[0]) != item[1])


def main(parent: int, connection: int, ledger: int, claims: int) -> None:
    share_claims(claims)
    server = _Server(Channel(socket.socket(fileno=connection)), ledger)
    threading.Thread(target=server._watch, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        server._serve()
    os._exit(0)
