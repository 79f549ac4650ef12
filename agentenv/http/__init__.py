"""The HTTP API. It translates requests to messages and decides nothing."""
