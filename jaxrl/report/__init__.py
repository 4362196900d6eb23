"""One HTML file that shows what runs have learned. It reads their folders, and needs no JAX."""
