"""A checkpoint's directory, and the reading and writing of its files."""
