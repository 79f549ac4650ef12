from agentenv.tasks import map_in_turns as map_in_turns
