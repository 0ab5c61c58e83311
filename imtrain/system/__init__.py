"""Errors, files and hardware."""
