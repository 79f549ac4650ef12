"""A sandbox's VMM, as the host sees it."""

from pathlib import Path


def in_memory(pid, *texts):
    """Whether each is in the guest's memory, which is the VMM's largest writable mapping."""
    mappings = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    spans = [[int(edge, 16) for edge in span.split("-")] for span, modes, *_ in mappings if modes.startswith("rw")]
    start, end = max(spans, key=lambda span: span[1] - span[0])
    with open(f"/proc/{pid}/mem", "rb") as file:
        file.seek(start)
        memory = file.read(end - start)
    return [text in memory for text in texts]
