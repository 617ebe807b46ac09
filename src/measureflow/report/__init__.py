"""Plots and self-contained HTML pages. Nothing here imports JAX."""
