"""Runs in each guest, as a command that never ends. It holds numbers in memory and on disk, and says what it finds.

A line `NUMBER FIRST COUNT BALLAST_MIB SPIN` makes it report, and then write the number into COUNT slots from FIRST.
With SPIN it goes on writing to its disk until the next line, so that faults and captures meet I/O in flight.
No fault excuses an I/O error, so one ends it.
"""

import json
import mmap
import os
import select
import sys

SLOTS, RING, PAGE = 16, 8, 4096
SPIN_SECONDS = 0.01


def page_of(number):
    return number.to_bytes(8) * (PAGE // 8)


def numbers_in(buffer):
    pages = [buffer[at : at + PAGE] for at in range(0, len(buffer), PAGE)]
    return [int.from_bytes(page[:8]) if page == page[:8] * (PAGE // 8) else "torn" for page in pages]


class Witness:
    def __init__(self):
        self.fd = os.open("witness.data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)  # Past the guest's page cache.
        self.memory, self.buffer = (mmap.mmap(-1, (SLOTS + RING) * PAGE, mmap.MAP_PRIVATE) for _ in range(2))
        self.ballast, self.ballast_stamp = b"", b""
        self.turns = 0
        self.write(0, SLOTS + RING, 0)
        os.fsync(self.fd)

    def write(self, first, count, number):
        self.memory[first * PAGE : (first + count) * PAGE] = page_of(number) * count
        os.pwrite(self.fd, memoryview(self.memory)[first * PAGE : (first + count) * PAGE], first * PAGE)

    def report(self):
        os.preadv(self.fd, [self.buffer], 0)
        memory, disk = numbers_in(self.memory), numbers_in(self.buffer)
        return {
            "slots": memory[:SLOTS],
            "differs": None if disk == memory else {"memory": memory, "disk": disk},
            "ballast": self.ballast[::PAGE] == self.ballast_stamp,
        }

    def grow(self, mebibytes, number):
        self.ballast = mmap.mmap(-1, mebibytes << 20, mmap.MAP_PRIVATE)
        self.ballast[::PAGE] = self.ballast_stamp = bytes([1 + number % 255]) * (len(self.ballast) // PAGE)

    def run(self):
        spinning = False
        with open(0, "rb", buffering=0) as lines:
            while True:
                if spinning and not select.select([lines], [], [], SPIN_SECONDS)[0]:
                    self.turns += 1
                    self.write(SLOTS + self.turns % RING, 1, self.turns)
                    continue
                number, first, count, ballast_mib, spinning = map(int, lines.read(64).split())
                report = self.report()
                self.write(first, count, number)
                if ballast_mib:
                    self.grow(ballast_mib, number)
                os.write(sys.stdout.fileno(), f"{number} {json.dumps(report)}\n".encode())


if __name__ == "__main__":
    Witness().run()
