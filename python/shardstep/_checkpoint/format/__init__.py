"""What a checkpoint says: its manifest, its values and its safetensors headers."""
