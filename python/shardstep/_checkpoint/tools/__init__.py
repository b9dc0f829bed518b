"""What the `shardstep` command does with a checkpoint."""
