"""Errors, files, hardware and process-wide settings."""
