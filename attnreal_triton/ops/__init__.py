"""The attention functions and their backends."""
