"""The algorithms: each turns a step's scored groups into updates of a `Trainer`.

Start with `policy_gradient.py`, which is GRPO and its family.
"""
