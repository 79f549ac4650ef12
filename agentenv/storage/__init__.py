"""Layered disks and memory, the daemon that serves them, and the snapshot repository."""
