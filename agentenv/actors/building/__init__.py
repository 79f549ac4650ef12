"""Building templates from steps and Dockerfiles."""
