"""The virtual machine: its kit, its jail, its monitor and the channel to its guest."""
