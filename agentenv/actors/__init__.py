"""All orchestration: each resource has one owner, and the owner is an actor."""
