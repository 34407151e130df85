"""From the messages of a run of video to what its decoder gets.

The chain has seen these messages since they were located, so decode threads need not wait for its lock.
"""

from framefeed.codecs.stream import CodecConfig, Packets
from framefeed.formats.ros.chain import Chain
from framefeed.formats.ros.headers import DELIMITERS, Role
from framefeed.formats.ros.labels import Doubt, video_config
from framefeed.formats.ros.sample_depth import sample_depth
from framefeed.storage.source import Buffer


def video_packets(chain: Chain, first: int, stop: int, parts: list[Buffer]) -> tuple[Packets, Doubt | None]:
    """`parts` is the data of these messages, and of any after them with the rest of the last picture."""
    headers = chain.headers(first)
    data = _joined(chain, first, parts)[: stop - first] if chain.has_extras else parts
    if not chain.is_key(first):
        # The configuration matters only to a run that begins at a keyframe.
        return Packets(CodecConfig(headers.codec), data), None
    config, doubt = key_config(chain, first, data[0])
    if headers.codec == "av1" and not headers.sets_before:
        data[0] = b"".join([*(each[2] for each in chain.sets(first)), data[0]])
    return Packets(config, data), doubt


def key_config(chain: Chain, key: int, data: Buffer) -> tuple[CodecConfig, Doubt | None]:
    label, sets = chain.headers(key).label, chain.sets(key)
    # dav1d takes its sequence header only from a packet.
    extradata = b"" if label.codec == "av1" else b"".join(each[2] for each in sets)
    return video_config(label, extradata, *sample_depth(label.codec, sets, data))


def _joined(chain: Chain, first: int, parts: list[Buffer]) -> list[Buffer]:
    """One packet a message, with each picture whole in its first. See Note [Split pictures]."""
    joined: list[Buffer] = []
    while (at := len(joined)) < len(parts):
        headers, more = chain.headers(first + at), len(chain.rest(first + at))
        nothing = DELIMITERS.get(headers.codec, b"")
        whole = b"" if headers.role is Role.REST else b"".join(parts[at : at + 1 + more])
        joined += [whole or nothing] + [nothing] * more
    return joined
