"""Readers that turn folders, tables, archives, packs and built-in data sets into labelled splits."""
