"""The trainer: log-probabilities, gradients and optimizer steps for any loss over tokens.

Start with `trainer.py`. It has `batch.py` pack sequences into micro-batches, and gives those to the
device programs of `forward.py`.
"""
