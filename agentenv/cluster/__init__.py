"""Many nodes behind one address. docs/cluster.md has the reasoning. A node on its own imports none of this."""
