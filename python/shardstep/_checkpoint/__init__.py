"""Checkpoints. docs/checkpoint-format.md specifies the files."""
