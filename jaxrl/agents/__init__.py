"""A user's agent and the ways in which it talks to the policy. Nothing here needs JAX."""
