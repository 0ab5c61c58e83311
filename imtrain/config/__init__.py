"""Parsing the options, and resolving those that the user left open. Parsing does not import torch."""
