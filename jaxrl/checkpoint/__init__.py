"""Checkpoints: what they hold, how that is stored, and how they are written and found."""
