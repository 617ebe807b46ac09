"""The config file: its keys, their defaults and their checks. Nothing here imports JAX."""
