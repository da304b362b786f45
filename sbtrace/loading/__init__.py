"""Find a checkpoint, describe it, and load its weights."""
