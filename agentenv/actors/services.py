"""All that the API can reach: the node, and what is built on top of it."""

from agentenv.actors.building.builds import Builds
from agentenv.actors.census import Census
from agentenv.actors.density.pressure import Pressure
from agentenv.actors.imaging.images import Images
from agentenv.actors.monitoring import Monitoring
from agentenv.actors.node import Node
from agentenv.actors.repository.collector import Collector
from agentenv.actors.repository.sharing import Sharing
from agentenv.actors.repository.transfer import Transfers
from agentenv.actors.trajectory.diff import Differ
from agentenv.actors.trajectory.grading import Grader


class Services:
    """Made before the node's supervisor runs. Each adds its own actors to that."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.pressure = Pressure(node)
        self.sharing = Sharing(node)
        self.collector = Collector(node)
        self.transfers = Transfers(node)
        self.monitoring = Monitoring(node)
        self.census = Census(node)
        self.differ = Differ(node)
        self.grader = Grader(node)
        self.images = Images(node)
        self.builds = Builds(node, self.images)
