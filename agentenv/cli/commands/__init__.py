"""The commands of `aenv`, by topic. Each module lists its own in `COMMANDS`."""
