"""The control plane: E2B's REST API and our additions to it."""
