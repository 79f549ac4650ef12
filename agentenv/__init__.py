"""AgentENV: microVM sandboxes for AI agents."""
