"""The numerical building blocks whose speed matters: attention, products and log-probabilities."""
