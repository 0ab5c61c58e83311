"""From folders, tables, packs and built-in sets to labelled splits."""
