"""Processes, meshes, and what hosts exchange."""
