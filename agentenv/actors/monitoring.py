"""Measurements of sandboxes."""

from agentenv.actors.node import Node


class Monitoring:
    def __init__(self, node: Node) -> None:
        self._node = node
