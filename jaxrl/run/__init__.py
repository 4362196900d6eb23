"""A training run: the loop, the parts that it is given, and the folder that records it.

Start with `loop.py`. `build.py` chooses the parts, and `lifecycle.py` starts, resumes and ends.
"""
