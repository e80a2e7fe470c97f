"""Who holds each slot of a preallocated cache."""

import weakref
from collections.abc import Collection
from typing import Generic, TypeVar

import torch

Owner = TypeVar("Owner")


class SlotOwners(Generic[Owner]):
    """Hands out a fixed number of slots, and evicts the least recently used when none is free.

    It refers to owners weakly, so one that has been dropped frees its slot without saying so.
    """

    def __init__(self, slots: int) -> None:
        # The least recently used is first.
        self._owners: dict[int, weakref.ref[Owner] | None] = dict.fromkeys(range(slots))

    def slot_of(self, owner: Owner) -> int | None:
        return next((slot for slot in self._owners if self._owner_of(slot) is owner), None)

    def take(self, busy: Collection[int]) -> tuple[int, Owner | None]:
        """Free a slot that is not `busy`. Return it, and the owner that was evicted, if any."""
        idle = (slot for slot in self._owners if slot not in busy)
        slot = min(idle, key=lambda slot: self._owner_of(slot) is not None)
        evicted = self._owner_of(slot)
        self.assign(slot, None)
        return slot, evicted

    def assign(self, slot: int, owner: Owner | None) -> None:
        """This also makes the slot the most recently used."""
        del self._owners[slot]
        self._owners[slot] = None if owner is None else weakref.ref(owner)

    def _owner_of(self, slot: int) -> Owner | None:
        reference = self._owners[slot]
        return reference() if reference else None


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()  # Loading leaves blocks that torch holds and no longer uses.
    with torch.cuda.device(device):
        return torch.cuda.mem_get_info()[0]
