"""Parsing, config files, and working out what the user left open. Parsing does not import torch."""
