"""Turning OCI images into layers and templates."""
