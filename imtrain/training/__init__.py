"""The components that train.py's training step uses, and saving and restoring their state."""
