"""Template builds."""

from agentenv.actors.images import Images
from agentenv.actors.node import Node


class Builds:
    def __init__(self, node: Node, images: Images) -> None:
        self._node, self._images = node, images
