"""Volumes: file systems that the host keeps, and serves to guests over NFS and to clients by path."""
