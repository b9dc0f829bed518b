"""An optimizer's saved state, whatever encodes it, and the loader that restores it."""
