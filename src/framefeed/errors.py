"""Every error that framefeed raises, each also a built-in that a caller would catch."""

import copy
import pickle
import traceback
import warnings
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")
E = TypeVar("E", bound=BaseException)


def printable(text: str) -> str:
    """Escape control characters, so that a name taken from a dataset cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Advice(str):
    """A remedy that names Python's arguments, and carries the same remedy in the command line's flags."""

    in_flags: str

    def __new__(cls, text: str, in_flags: str = "") -> Self:
        advice = super().__new__(cls, text)
        advice.in_flags = in_flags
        return advice


class FramefeedError(Exception):
    """The base of all framefeed errors. The message names the source, the cause and the remedy.

    Its fields say the same to a program. Each is None where it does not apply or is not known.

    Args:
        *args: The cause, in words.
        kind: A stable name for the sort of error, such as "missing_file". Match on this, and not on the text.
        episode: The number of the episode that is at fault.
        camera: The key of the camera that is at fault.
        file: The path or URL of the file that is at fault.
        remedy: What to do about it, in words. The message ends with this.
    """

    _place = ""

    def __init__(
        self,
        *args: object,
        kind: str | None = None,
        episode: int | None = None,
        camera: str | None = None,
        file: str | None = None,
        remedy: str | None = None,
    ) -> None:
        super().__init__(*args)
        self.kind, self.episode, self.camera, self.file, self.remedy = kind, episode, camera, file, remedy

    @property
    def detail(self) -> str:
        """The cause, without the episode and camera that `at` put in front."""
        return printable(super().__str__())

    @property
    def cause(self) -> str:
        """The message without its remedy."""
        return self._place + self.detail

    def __str__(self) -> str:
        return f"{self.cause} {printable(self.remedy)}" if self.remedy else self.cause

    def within(self, context: str, **fields: Any) -> "FramefeedError":
        """A copy of this error whose message begins with where it happened.

        Args:
            context: The words to put in front, such as a dataset's name.
            **fields: Values for those of its fields that are None.
        """
        error = type(self)(f"{context}: {self.cause}", **fields)
        vars(error).update({name: value for name, value in vars(self).items() if value is not None})
        error._place = ""
        return error

    def at(self, episode: int | None = None, camera: str | None = None) -> "FramefeedError":
        """A copy that has this episode and camera in its fields, and names them first.

        Args:
            episode: The episode's number, or None to keep the error's own.
            camera: The camera's key, or None to keep the error's own.
        """
        error = copy.copy(self)
        error.__cause__ = self.__cause__
        error.episode = self.episode if episode is None else int(episode)
        error.camera = self.camera if camera is None else camera
        places = [f"episode {error.episode}"] * (error.episode is not None)
        places += [f"camera {error.camera!r}"] * (error.camera is not None)
        error._place = printable(", ".join(places) + ": ") if places else ""
        return error


class BadValueError(FramefeedError, ValueError):
    """An argument, or the content of a file, cannot be used."""


class BadTypeError(FramefeedError, TypeError):
    """An argument is of the wrong kind."""


class BadIndexError(FramefeedError, IndexError):
    """A frame or sample number is out of range."""


class StorageError(FramefeedError, OSError):
    """Bytes could not be read."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file or object does not exist."""


class AccessDeniedError(StorageError, PermissionError):
    """A service wants other credentials."""


class CannotListError(StorageError):
    """A folder's files can be read, but not listed."""


class UnavailableError(FramefeedError, RuntimeError):
    """A feature needs a package or a device that this machine lacks."""


def warn_of(
    fault: FramefeedError | str,
    topic: str | None = None,
    stacklevel: int = 2,
    category: type[Warning] = UserWarning,
) -> None:
    """Warn of what reading goes on in spite of. The warning's `fault` has the fields, which `check` reports.

    A reader that warns only once on a topic names it, since each of its helpers may do so.
    """
    warning = category(printable(str(fault)))
    vars(warning)["fault"] = fault if isinstance(fault, FramefeedError) else FramefeedError(fault)
    if topic is not None:
        vars(warning)["topic"] = topic
    warnings.warn(warning, stacklevel=stacklevel + 1)


def portable(error: BaseException) -> BaseException:
    """An error that can go to another process. One that is not ours takes its traceback along, as a note."""
    if isinstance(error, FramefeedError):
        return error
    where = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"In another process:\n{where}")
    return error


def or_fault(call: Callable[[T], R], argument: T) -> R | FramefeedError:
    """The call's result or its error, for work that goes on past one part's fault."""
    try:
        return call(argument)
    except FramefeedError as error:
        return error


class Translating(Generic[E]):
    """A block whose errors of some kinds are raised as what `translate` makes of them, if that is not None.

    From Python 3.12 on, an error that a generator's `contextmanager` catches is left in a cycle with its
    traceback. That keeps the callers' datasets, with their memory and descriptors, until a collection.
    """

    __slots__ = ("_kinds", "_translate")

    def __init__(
        self, kinds: type[E] | tuple[type[E], ...], translate: Callable[[E], BaseException | None]
    ) -> None:
        self._kinds, self._translate = kinds, translate

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, self._kinds) and (ours := self._translate(error)):
            try:
                # Another library's error is not shown. See Note [Secrets].
                raise ours from error.__cause__ if isinstance(error, FramefeedError) else None
            finally:
                del ours  # Its traceback has this frame.


def errors_within(context: str, **fields: Any) -> Translating[FramefeedError]:
    """Name `context` in any framefeed error that the block raises."""
    return Translating(FramefeedError, lambda error: error.within(context, **fields))


def errors_at(episode: int | None = None, camera: str | None = None) -> Translating[FramefeedError]:
    """Give any framefeed error that the block raises this episode and camera."""
    return Translating(FramefeedError, lambda error: error.at(episode, camera))
