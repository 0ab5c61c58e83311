"""How much memory the cache may take: at the start, and as the machine fills up."""

from typing import NamedTuple

from imtrain.system.hardware import Memory

PAGE_TABLE_SHARE = 1 / 512  # What each process that reads the cache spends on its addresses.
SMALL_SHARE = 1 / 8  # A cache of this share of the free memory harms no one.
LEFT_FREE, LAST_RESERVE = 1 / 4, 1 / 10  # Of the total.


class Footprint(NamedTuple):
    """An estimate for some images, in bytes."""

    files: float
    decoded: float


def node_budget(needed: Footprint, free: int, processes: int) -> int:
    """The most that the caches of all the ranks on a node may hold."""
    half = free / 2 / (1 + processes * PAGE_TABLE_SHARE)
    if needed.files < free < needed.decoded:
        # The system holds the other images' files in memory. Pushing those out would cost more than decoding does.
        return int(min(half, (free - needed.files) / (1 - needed.files / needed.decoded)))
    return int(half)


def may_grow(held: int, memory: Memory) -> bool:
    """No cache outgrows the free memory, and however many runs start at once, they leave a part of it free."""
    return held < SMALL_SHARE * memory.free or memory.free > max(held, LEFT_FREE * memory.total)


def must_give_back(held: int, memory: Memory) -> bool:
    return memory.free < min(held, LAST_RESERVE * memory.total)
