"""The agent that runs inside the VM, and the wire types that both sides import."""
