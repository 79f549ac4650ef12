"""Templates, and all that passes between this node and the repository or its peers."""
