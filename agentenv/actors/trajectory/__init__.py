"""Trees of steps: checkpoints, diffs and grading."""
