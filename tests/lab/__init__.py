"""An emulated host that has KVM, ublk and cgroup v2, for running this checkout on machines that lack them."""
