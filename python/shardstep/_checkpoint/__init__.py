"""Checkpoints. docs/formats.md specifies the files."""
