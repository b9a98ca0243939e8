"""Freeze parts of a model so that nothing in them changes, and undo that."""
