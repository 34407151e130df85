"""Memory files, mapped so that they can have huge pages."""

import os
from pathlib import Path

import pytest

from framefeed.storage.mapping import HUGE_PAGE, SharedMapping, create_memory_file


@pytest.fixture
def descriptor():
    yield (descriptor := create_memory_file("ff-test"))
    os.close(descriptor)


def mapped_ranges():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [
        tuple(int(edge, 16) for edge in line.split()[0].split("-")) for line in lines if "ff-test" in line
    ]


@pytest.mark.parametrize("size", [1, 4097, HUGE_PAGE, 3 * HUGE_PAGE + 5])
def test_a_mapping_begins_at_a_huge_page_and_ends_with_its_last_array(descriptor, size):
    os.ftruncate(descriptor, size)
    array = SharedMapping(descriptor, size).array()
    array[-1] = 7
    assert os.pread(descriptor, 1, size - 1) == b"\7"
    ((begin, end),) = mapped_ranges()
    assert begin % HUGE_PAGE == 0 and 0 <= end - begin - size < os.sysconf("SC_PAGE_SIZE")
    del array
    assert not mapped_ranges()


@pytest.mark.parametrize(("begin", "end", "pages"), [(0.5, 0.9, 0), (0.5, 1.1, 1), (1, 2, 1), (0.5, 3.5, 2)])
def test_huge_pages_are_taken_only_where_they_begin_in_the_range_and_change_no_byte(
    descriptor, begin, end, pages
):
    os.ftruncate(descriptor, size := 7 * HUGE_PAGE // 2)
    os.pwrite(descriptor, b"before", 0)
    mapping, before = SharedMapping(descriptor, size), os.fstat(descriptor).st_blocks
    is_granted = mapping.take_huge_pages(int(begin * HUGE_PAGE), int(end * HUGE_PAGE))
    taken = (os.fstat(descriptor).st_blocks - before) * 512
    assert taken == pages * HUGE_PAGE if is_granted else taken <= pages * HUGE_PAGE
    assert mapping.array().tobytes() == b"before".ljust(size, b"\0")
