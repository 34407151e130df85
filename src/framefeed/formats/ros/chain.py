"""Which keyframe each message of a video topic decodes from, worked out only where it is asked for."""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from framefeed.arguments import IntArray
from framefeed.formats.ros.headers import HEAD_BYTES, NEEDED_SETS, FragmentError, Headers, ParameterSet, Role
from framefeed.formats.ros.labels import Doubt, Label
from framefeed.formats.ros.messages import MessageError
from framefeed.formats.ros.references import follows, is_field, shows_before
from framefeed.formats.ros.scan_cache import Record

T = TypeVar("T")

_KEYS = (Role.KEY, Role.OPEN_KEY)
_NO_FRAME = (Role.NO_PICTURE.value, Role.REST.value, Role.HIDDEN.value)
_NOT_SHOWN = frozenset([Role.LEADING.value, Role.NO_PICTURE.value, Role.REST.value])
_UNREADABLE = (Role.UNREADABLE, Role.FRAGMENT)
_MAX_LOOK_BACK = 64
_WHOLE = 1
# FFmpeg's decoders for these seldom notice that a picture stops early.
_HEEDLESS = ("hevc", "vp9")
_COLUMNS = ("_headers_id", "_heads", "_sequence", "_sets_id", "_anchor", "_roles", "_ending")


class Fault(IntEnum):
    """Why a frame has no keyframe to start from. Negative, to stand in for one."""

    NO_KEYFRAME = -1
    LOST_MESSAGE = -2
    NO_PICTURE = -3
    NO_PARAMETERS = -4
    UNREADABLE = -5
    MANY_PICTURES = -6
    CUT = -7


class _Table(Generic[T]):
    """Numbers distinct values from 1."""

    def __init__(self, values: Iterable[T] = ()) -> None:
        self.values = list(values)
        self._ids = {value: number for number, value in enumerate(self.values, 1)}

    def id_of(self, value: T) -> int:
        if value not in self._ids:
            self.values.append(value)
            self._ids[value] = len(self.values)
        return self._ids[value]

    def __getitem__(self, number: Any) -> T:
        return self.values[int(number) - 1]


class Chain:
    """Keeps 38 bytes for each message that it has seen. Not thread-safe; pickles if its callables do.

    `inspect` gives a message's headers, head and sequence number. `lost_before` says whether a skip in
    those numbers just before a message is a loss. `is_prompt` says whether a message was logged right after
    the one before it, and `shares_chunk` whether it is read along with that one. `breaks` are the messages
    that are known to follow a loss.
    """

    def __init__(
        self,
        count: int,
        inspect: Callable[[int], tuple[Headers, bytes, int]],
        lost_before: Callable[[int], bool],
        is_prompt: Callable[[int], bool],
        shares_chunk: Callable[[int], bool],
        breaks: frozenset[int],
    ) -> None:
        self._inspect = inspect
        self._lost_before = lost_before
        self._is_prompt = is_prompt
        self._shares_chunk = shares_chunk
        self._breaks = breaks
        self.has_extras = False
        """Whether any message seen so far is no frame."""
        self.uneven_at: int | None = None
        """A picture in more or fewer messages than the one before, where a decoder would miss a loss."""
        self._has_whole_key = False
        # In all of these 0 means "not known yet", so untouched pages take no memory.
        self._headers_id = np.zeros(count, np.int32)
        self._heads = np.zeros((count, HEAD_BYTES), np.uint8)
        self._sequence = np.zeros(count, np.uint32)
        self._sets_id = np.zeros(count, np.int32)
        """For a keyframe, the parameter sets in force."""
        self._anchor = np.zeros(count, np.int32)
        """One more than the last keyframe, if all is sound from there to here, or else a `Fault`."""
        self._roles = np.zeros(count, np.uint8)
        self._ending = np.zeros(count, np.int8)
        """`_WHOLE` if the messages after a picture's show nothing of it to be missing, or else a `Fault`."""
        self._headers: _Table[Headers] = _Table()
        self._sets: _Table[tuple[ParameterSet, ...]] = _Table()

    @property
    def has_unreadable(self) -> bool:
        return any(each.role is Role.UNREADABLE for each in self._headers.values)

    def learnt(self) -> Record:
        header = {
            "facts": (self.has_extras, self.uneven_at, self._has_whole_key),
            "headers": [
                (*each[:3], _spelt(each.sets_before), _spelt(each.sets_after), each.pictures)
                for each in self._headers.values
            ],
            "sets": list(map(_spelt, self._sets.values)),
        }
        return Record(header, [getattr(self, name) for name in _COLUMNS] if self._headers.values else [])

    def recall(self, learnt: Record) -> None:
        header = learnt.header
        self.has_extras, self.uneven_at, self._has_whole_key = header["facts"]
        self._headers = _Table(
            Headers(
                Label(*label)._replace(doubt=doubt and Doubt(*doubt)),
                Role(role),
                is_reference,
                _read(before),
                _read(after),
                count,
            )
            for (*label, doubt), role, is_reference, before, after, count in header["headers"]
        )
        self._sets = _Table(map(_read, header["sets"]))
        vars(self).update(zip(_COLUMNS, learnt.arrays))

    def unseen(self, numbers: IntArray) -> IntArray:
        unseen: IntArray = numbers[self._headers_id[numbers] == 0]
        return unseen

    def headers(self, number: int) -> Headers:
        if not (known := self._headers_id.item(number)):
            try:
                headers, head, self._sequence[number] = self._inspect(number)
                self._heads[number, : len(head)] = np.frombuffer(head, np.uint8)
            except MessageError as error:
                headers = Headers(Label(""), _UNREADABLE[isinstance(error, FragmentError)])
            self.has_extras |= headers.role in _NO_FRAME
            self._headers_id[number] = known = self._headers.id_of(headers)
        return self._headers[known]

    def start(self, number: int) -> int:
        """The message at which decoding must start for this one's picture, or a `Fault`."""
        key = self._resolve(number)
        role = self._roles.item(number)
        if role in _NO_FRAME:
            return Fault.NO_PICTURE
        if key < 0:
            return key
        ending: int = self._ending.item(number)
        if not ending:
            self._ending[number] = ending = self._end(number)
        if ending < 0:
            return ending
        if role != Role.LEADING.value:
            return key
        if not key or self._roles[key] == Role.KEY.value:
            return Fault.NO_KEYFRAME
        earlier = self._resolve(key - 1)
        return earlier if earlier < 0 or self._follows(key, earlier) else Fault.LOST_MESSAGE

    def is_key(self, number: int) -> bool:
        return self.headers(number).role in _KEYS

    def rest(self, number: int) -> range:
        """The messages that go on with this one's picture, once `start` has been asked for it."""
        stop, ids = number + 1, self._headers_id
        while stop < len(ids) and ids[stop] and self._headers[ids[stop]].role is Role.REST:
            stop += 1
        return range(number + 1, stop)

    def _end(self, number: int) -> int:
        """See Note [Split pictures]."""
        stop, count = number + 1, len(self._anchor)
        is_heedless = (headers := self.headers(number)).codec in _HEEDLESS
        # Otherwise a stream that sends its keyframes whole is not worth a chunk's read for each look ahead.
        is_plain = self._has_whole_key and not (self.has_extras or is_heedless)
        if stop < count and is_plain and not (self._shares_chunk(stop) or self._is_prompt(stop)):
            return _WHOLE
        while stop < count and self.headers(stop).role is Role.REST:
            if (fault := self._resolve(stop)) < 0:
                return fault
            stop += 1
        if stop < count and self.headers(stop).role is Role.FRAGMENT:
            return Fault.CUT if is_heedless or self._is_prompt(stop) else _WHOLE
        more, is_lost = stop - number - 1, stop < count and self._skips(stop)
        if is_lost and (more or self._rest_before(number) or (is_heedless and self.has_extras)):
            return Fault.LOST_MESSAGE
        if stop == count and more < (self._rest_before(number) or 0):
            return Fault.CUT
        if is_heedless and self.has_extras and self._rest_before(number) not in (None, more):
            self.uneven_at = number
        self._has_whole_key |= headers.role in _KEYS
        return _WHOLE

    def _rest_before(self, number: int) -> int | None:
        """Over how many further messages the picture before this one was split, if there is one."""
        count = 0
        for previous in range(number - 1, max(number - _MAX_LOOK_BACK, -1), -1):
            if (role := self.headers(previous).role) not in (Role.REST, Role.NO_PICTURE):
                return count
            count += role is Role.REST
        return None

    def broken_at(self, number: int) -> int:
        """The first message of the stretch that shares this one's fault."""
        if self._resolve(number) >= 0 and self._roles[number] == Role.LEADING.value:
            number = max(self._resolve(number) - 1, 0)
        fault = self._resolve(number)
        while number and fault < 0 and self._anchor[number - 1] == fault:
            if self.headers(number).role in (*_KEYS, *_UNREADABLE):
                break
            number -= 1
        return number

    def not_shown(self, first: int, stop: int) -> list[int]:
        """The messages of a sound run that give no picture when decoding starts at `first`."""
        roles, anchors = self._roles[first:stop], self._anchor[first:stop]
        if _NOT_SHOWN.isdisjoint(roles.tobytes()):
            return []
        leading = (roles == Role.LEADING.value) & (anchors == first + 1)
        numbers: list[int] = (first + np.flatnonzero(leading | _are_extra(roles))).tolist()
        return numbers

    def shown_early(self) -> Iterator[tuple[int, int]]:
        """Neighbours, among the sound pictures seen so far, of which the second is shown first."""
        pictures = np.flatnonzero((self._anchor > 0) & ~_are_extra(self._roles))
        previous, numbers = pictures[:-1], pictures[1:]
        # An IDR picture, whose head is empty, is shown first. Only H.264 and HEVC have heads at all.
        paired = (self._anchor[previous] == self._anchor[numbers]) & (self._heads[previous].any(1))
        for before, number in zip(previous[paired].tolist(), numbers[paired].tolist()):
            key, heads = self._key_of(number), (self._heads[n].tobytes() for n in (number, before))
            if shows_before(self.headers(key).codec, self.sets(key), *heads):
                yield before, number

    def _resolve(self, number: int) -> int:
        if self._anchor.item(number):
            return self._key_of(number)
        first = number
        while first and not self._anchor.item(first) and self.headers(first).role not in _KEYS:
            first -= 1
        for each in range(first + bool(self._anchor.item(first)), number + 1):
            key = self._step(each)
            self._anchor[each] = key + (key >= 0)
        return self._key_of(number)

    def _key_of(self, number: int) -> int:
        anchor: int = self._anchor.item(number)
        return anchor - (anchor > 0)

    def _step(self, number: int) -> int:
        """A message's keyframe, given that it is one or that the message before it is resolved."""
        headers = self.headers(number)
        role = headers.role
        if role is Role.BIDIRECTIONAL:
            before = (int(self._roles[n]) for n in range(number - 1, max(number - _MAX_LOOK_BACK, -1), -1))
            leads = next((each for each in before if each not in _NO_FRAME), 0) in (
                Role.OPEN_KEY,
                Role.LEADING,
            )
            role = Role.LEADING if leads else Role.INTER
        self._roles[number] = role
        if role in _UNREADABLE:
            return Fault.UNREADABLE
        if role in _KEYS:
            key = Fault.NO_PARAMETERS if self.missing_sets(number) else number
        else:
            key = self._key_of(number - 1) if number else Fault.NO_KEYFRAME
        if key >= 0 and headers.pictures > 1 and not self._is_field_pair(number, key):
            return Fault.MANY_PICTURES
        return key if key < 0 or role in _KEYS or self._follows(number, key) else Fault.LOST_MESSAGE

    def _is_field_pair(self, number: int, key: int) -> bool:
        headers, head = self.headers(number), self._heads[number].tobytes()
        return headers.pictures == 2 and headers.codec == "h264" and is_field(self.sets(key), head)

    def _skips(self, number: int) -> bool:
        """Whether the files or the sequence numbers show a loss just before this message."""
        if number in self._breaks:
            return True
        return self._sequence.item(number) - self._sequence.item(number - 1) > 1 and self._lost_before(number)

    def _follows(self, number: int, key: int) -> bool:
        """Whether nothing is missing just before this message. See Note [Lost messages]."""
        if self._skips(number):
            return False
        headers, codec = self.headers(number), self.headers(key).codec
        if headers.role is Role.NO_PICTURE:
            return True
        if headers.codec != codec:
            return False
        if headers.role is Role.REST:
            return self.headers(number - 1).role is not Role.NO_PICTURE
        for previous in range(number - 1, max(key, number - _MAX_LOOK_BACK) - 1, -1):
            if self.headers(previous).is_reference:
                return follows(codec, self.sets(key), *(self._heads[n].tobytes() for n in (number, previous)))
        return True

    def missing_sets(self, key: int) -> list[str]:
        present = {kind for kind, _, _ in self.sets(key)}
        needed = NEEDED_SETS.get(self.headers(key).codec, {})
        return [name for kind, name in needed.items() if kind not in present]

    def sets(self, key: int) -> tuple[ParameterSet, ...]:
        """The parameter sets in force at a keyframe.

        Where they are not repeated, only reading back to their message proves that they have not changed.
        """
        if not self._sets_id[key]:
            codec, first = self.headers(key).codec, key
            needed = NEEDED_SETS.get(codec, {}).keys()
            missing = needed - {kind for kind, _, _ in self.headers(key).sets_before}
            sets: tuple[ParameterSet, ...] = ()
            while missing and first:
                first -= 1
                if (headers := self.headers(first)).codec == codec:
                    missing -= {kind for kind, _, _ in headers.sets_before + headers.sets_after}
                    if self._sets_id[first]:
                        sets = self._sets[self._sets_id[first]]
                        break
            for number in range(first, key + 1):
                if (headers := self.headers(number)).codec == codec:
                    sets = _updated(sets, headers.sets_before)
                    if headers.role in _KEYS and (not first or needed <= {kind for kind, _, _ in sets}):
                        self._sets_id[number] = self._sets.id_of(sets)
                    if number < key:
                        sets = _updated(sets, headers.sets_after)
            self._sets_id[key] = self._sets.id_of(sets)
        return self._sets[self._sets_id[key]]


def _spelt(sets: tuple[ParameterSet, ...]) -> list[tuple[int, int, str]]:
    return [(kind, number, data.hex()) for kind, number, data in sets]


def _read(spelt: list[tuple[int, int, str]]) -> tuple[ParameterSet, ...]:
    return tuple((kind, number, bytes.fromhex(data)) for kind, number, data in spelt)


def _are_extra(roles: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Hidden pictures are not: damage to one must be noticed."""
    extra: NDArray[np.bool_] = (roles == Role.NO_PICTURE.value) | (roles == Role.REST.value)
    return extra


def _updated(old: tuple[ParameterSet, ...], new: tuple[ParameterSet, ...]) -> tuple[ParameterSet, ...]:
    if not new:
        return old
    replaced = {each[:2] for each in new}
    kept = [each for each in old if each[:2] not in replaced]
    return tuple(sorted(dict.fromkeys([*kept, *new]), key=lambda each: each[0]))
