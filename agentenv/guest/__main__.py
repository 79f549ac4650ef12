"""The guest's first process."""

from agentenv.guest import boot
from agentenv.guest.agent import Agent

boot.prepare_guest()
agent = Agent(boot.open_port())
boot.settle_interpreter()
agent.run()
