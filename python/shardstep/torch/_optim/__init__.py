"""What the torch optimizers are made of."""
