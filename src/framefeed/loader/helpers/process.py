"""One helper process as the trainer sees it: starting it, calling it, and learning of its end."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, Protocol

from framefeed.counters import Counters
from framefeed.errors import UnavailableError
from framefeed.executor import LockFreeFuture
from framefeed.loader.helpers.transport import MAX_BUFFERS, BufferBorrower, Channel, PackedValue, memory_file

EXIT_PATIENCE_S = 0.3
# A scheduler sends these to all of a job's processes, and the trainer decides what they mean. A helper has
# them blocked from its first instruction, and ends when the trainer does.
_JOB_SIGNALS = {
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
} | {number for number in signal.valid_signals() if number > signal.SIGSYS}
# It runs none of the user's script, so that needs no guard. The path makes it import this same framefeed.
# The package's `__init__` is not run, so that only the modules of the dataset's own format are imported.
# A batch's plan has more objects than the collector's default threshold, which would go through each plan.
_PROGRAM = """import gc, importlib.util, sys
gc.set_threshold(10_000)
sys.path[:] = sys.argv[5:]
sys.modules["framefeed"] = importlib.util.module_from_spec(importlib.util.find_spec("framefeed"))
from framefeed.loader.helpers.server import main
main(*map(int, sys.argv[1:5]))"""


class HelperEndedError(UnavailableError):
    """A helper process is gone, with the batches that it was reading."""

    ending = ""


class Listener(Protocol):
    """Called on a helper's receiving thread. A token stands for a source."""

    def counted(self, helper: "Helper", token: int, counts: Counters) -> None: ...

    def warned(self, token: int | None, warning: Warning) -> None: ...


class Helper:
    """Thread-safe. Threads of its own send and receive, so that Ctrl-C never cuts a message in two."""

    def __init__(self, claims: int, listener: Listener) -> None:
        with ExitStack() as stack:
            ours, theirs = socket.socketpair()
            self.channel = Channel(ours)
            stack.enter_context(theirs)
            stack.callback(os.close, ledger := memory_file("ledger", MAX_BUFFERS))
            self._borrower = BufferBorrower(ledger)
            passed = theirs.fileno(), ledger, claims
            paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
            stack.callback(
                signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, ())
            )
            signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, (os.getpid(), *passed)), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                pass_fds=passed,
                process_group=0,  # Out of reach of a terminal's Ctrl-Z.
            )
        self.sources: dict[int, Future[None]] = {}
        """By token, its answer to each description."""
        self.ending: str | None = None
        self._listener = listener
        self._tickets = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: SimpleQueue[tuple[tuple[Any, ...], int | None] | None] = SimpleQueue()
        self._sender = threading.Thread(target=self._send, name="framefeed-helper", daemon=True)
        self._sender.start()
        self.receiver = threading.Thread(target=self._receive, name="framefeed-helper", daemon=True)
        self.receiver.start()

    def is_alive(self) -> bool:
        return not self.ending and self.process.poll() is None

    def tell(self, *message: Any) -> None:
        self._outbox.put(((None, *message), None))

    def ask(self, *message: Any, descriptor: int | None = None) -> Future[Any]:
        """Like `tell`, it waits for nothing, so a finaliser may call it."""
        ticket = next(self._tickets)
        self._waiting[ticket] = future = LockFreeFuture[Any]()
        self._outbox.put(((ticket, *message), descriptor))
        self._fail_if_ended()
        return future

    def _send(self) -> None:
        try:
            while entry := self._outbox.get():
                self.channel.send(*entry[0], descriptor=entry[1])
                del entry
        finally:
            self.channel.end()

    def _receive(self) -> None:
        try:
            while True:
                self._handle(*self.channel.receive())
        except Exception as error:
            self.channel.end()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_PATIENCE_S)
            self.process.kill()
            status = self.process.wait()
            if not isinstance(error, EOFError | ConnectionError):
                self.ending = f"could not be heard ({error!r})"
            else:
                self.ending = (
                    f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                )
        self._outbox.put(None)
        self._sender.join()
        self.channel.socket.close()
        self._borrower.mappings.clear()  # Each batch that the trainer keeps holds only its own.
        self._fail_if_ended()

    def _handle(self, kind: str, *message: Any) -> None:
        if kind == "buffer":
            self._borrower.add(self.channel.descriptors.popleft(), *message)
        elif kind == "warning":
            self._listener.warned(*message)
        else:
            self._answered(*message)

    def _answered(self, ticket: int, packed: PackedValue, counts: dict[int, Counters]) -> None:
        value, error = self._borrower.unpack(packed)
        for token, values in counts.items():
            self._listener.counted(self, token, values)
        if error is None:
            self._waiting.pop(ticket).set_result(value)
        else:
            self._waiting.pop(ticket).set_exception(error)

    def ended_error(self) -> HelperEndedError:
        error = HelperEndedError(f"framefeed's helper process {self.process.pid} {self.ending}")
        error.ending = self.ending or ""
        return error

    def _fail_if_ended(self) -> None:
        with suppress(KeyError):
            while self.ending:
                self._waiting.popitem()[1].set_exception(self.ended_error())
