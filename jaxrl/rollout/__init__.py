"""From drawn prompts to scored groups.

The collector decides what is drawn and what is trained on. It has a rollout do the sampling: of
single responses, of an agent's episodes, or for supervised training of nothing at all.
"""
