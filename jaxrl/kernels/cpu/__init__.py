"""Attention kernels that are tuned for CPUs."""
