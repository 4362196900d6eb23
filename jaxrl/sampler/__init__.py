"""The sampler: continuous batching over a paged KV cache, with prefix caching.

Start with `sampler.py`. Each of its steps asks `scheduler.py` what to compute, has `batches.py` lay
that out as arrays, and gives them to the device programs of `runner.py`.
"""
