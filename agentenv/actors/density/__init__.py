"""Fitting sandboxes into the node's memory, and emptying the node."""
