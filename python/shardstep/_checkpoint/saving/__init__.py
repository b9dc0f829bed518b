"""How the ranks plan and write a checkpoint, while training waits or goes on."""
