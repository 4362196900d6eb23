"""Local and gs:// paths, and the lease on a workdir."""
