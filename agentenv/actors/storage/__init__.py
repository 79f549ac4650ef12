"""The owners of layers, block devices and memory devices, and what deletes layers."""
