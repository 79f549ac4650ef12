"""Each sandbox's network namespace, and what may leave it."""
