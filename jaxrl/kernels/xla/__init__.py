"""Attention kernels in plain XLA. They run on any device, and are the reference for the others."""
