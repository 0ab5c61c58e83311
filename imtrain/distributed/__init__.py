"""Several processes behind one small interface."""
