"""From what users bring, OCI images and Dockerfiles, to layers and build steps."""
