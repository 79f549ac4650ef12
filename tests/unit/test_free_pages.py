"""The reader of a guest kernel's page tables, against RAM that is laid out as Linux 6.12 does on a microvm."""

import ctypes
import mmap
import os
import struct

import numpy as np
import pytest

from agentenv.storage.free_pages import without_free
from agentenv.storage.memory import Ram

PAGE = 4096
GAP_START, GAP_END = 3 << 18, 4 << 18  # Frames.
VMEMMAP = 0xFFFFEA0000000000
BUDDY = 0xF0000000
TOP, NOTE_FRAME = 0x2000, GAP_END + 0x100
WRITTEN = np.arange(GAP_START - 4096, GAP_START + 4096)
NOTE = (
    "OSRELEASE=6.12\nSYMBOL(vmemmap)=ffffea0000000000\nSIZE(page)=64\nOFFSET(page._mapcount)=48\n"
    "OFFSET(page.private)=40\nNUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-268435456\nNUMBER(phys_base)=-16777216\n"
    "SYMBOL(init_top_pgt)=ffffffff83000000\nNUMBER(pgtable_l5_enabled)={l5}\n"
)


class Guest:
    """3.25 GiB, with its tables above the gap."""

    def __init__(self, levels=4, large_pages=True):
        self.memory = mmap.mmap(-1, 3328 << 20, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
        self.ram = Ram(os.getpid(), ctypes.addressof(ctypes.c_char.from_buffer(self.memory)), len(self.memory))
        self.write_note(NOTE.format(l5=int(levels == 5)))
        self._spare_tables, self._tables, self._homes = iter(range(GAP_END + 0x200, GAP_END + 0x300)), {}, {}
        for block, frame in enumerate((GAP_START - 32768, GAP_END)):
            first, home = (VMEMMAP + frame * 64) // PAGE, GAP_END + 0x1000 + block * 512
            for page in range(512):
                self._homes[first + page] = home + (page if large_pages else 511 - page)
                if not large_pages:
                    self._map(first + page, self._homes[first + page], levels, 0)
            if large_pages:
                self._map(first, home, levels, 1)

    def write(self, address, data):
        offset = address if address < GAP_START * PAGE else address - (GAP_END - GAP_START) * PAGE
        self.memory[offset : offset + len(data)] = data

    def write_note(self, text):
        self.write(NOTE_FRAME * PAGE, struct.pack("<III12s4000s", 11, len(text), 0, b"VMCOREINFO", text.encode()))

    def describe(self, frame, private, page_type):
        page, within = divmod(VMEMMAP + frame * 64, PAGE)
        self.write(self._homes[page] * PAGE + within + 40, struct.pack("<QII", private, page_type, 0))

    def left_out(self):
        return np.setdiff1d(WRITTEN, without_free(self.ram, WRITTEN, NOTE_FRAME * PAGE)).tolist()

    def _map(self, page, frame, levels, last_level):
        table = TOP
        for level in range(levels - 1, last_level, -1):
            slot = table * PAGE + (page >> 9 * level & 511) * 8
            table = self._tables[slot] = self._tables.get(slot) or next(self._spare_tables)
            self.write(slot, struct.pack("<Q", table << 12 | 0x67))
        flags = 1 << 63 | (0x11E3 if last_level else 0x1E3)  # Bit 12 of a large page, and 7 of a small one, is PAT.
        self.write(table * PAGE + (page >> 9 * last_level & 511) * 8, struct.pack("<Q", frame << 12 | flags))


@pytest.mark.parametrize(("levels", "large_pages"), [(4, True), (4, False), (5, True)])
def test_just_the_free_blocks_are_left_out_on_both_sides_of_the_gap(levels, large_pages):
    guest = Guest(levels, large_pages)
    guest.describe(GAP_START - 1024, 10, BUDDY)
    guest.describe(GAP_END + 7, 0, BUDDY)
    guest.describe(GAP_END + 2048 + 64, 3, BUDDY)
    guest.describe(GAP_END + 16, 2, 0xFFFFFFFF)  # Unmapped, with a small private value.
    guest.describe(GAP_END + 32, 0, 0xF5000000)  # A slab.
    guest.describe(GAP_END + 1024, 11, BUDDY)  # No such order.
    above = [7, *range(2048 + 64, 2048 + 72)]
    assert guest.left_out() == [*range(GAP_START - 1024, GAP_START), *(GAP_START + each for each in above)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda guest: guest.describe(GAP_END + 1023, 4, BUDDY),
        lambda guest: guest.write(NOTE_FRAME * PAGE, bytes(24)),
        lambda guest: guest.write_note(NOTE.format(l5=0).replace("=64", "=80")),
        lambda guest: guest.write_note(NOTE.format(l5=0).replace("-16777216", "-9999999999999999999")),
        lambda guest: guest.write_note(NOTE.format(l5=0).replace("ffffea0000000000", "ffffffffffffffff")),
        lambda guest: guest.write(TOP * PAGE, struct.pack("<Q", (GAP_START + 5) << 12 | 1) * 512),
        lambda guest: guest.write(TOP * PAGE, b"\xff" * PAGE),
    ],
)
def test_tables_that_make_no_sense_leave_nothing_out(damage):
    guest = Guest()
    guest.describe(GAP_END, 0, BUDDY)
    assert guest.left_out() == [GAP_START]
    damage(guest)
    assert guest.left_out() == []
