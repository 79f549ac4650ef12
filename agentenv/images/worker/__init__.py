"""The confined process that writes a layer: all that parses a user's tar stream or touches their file system."""
