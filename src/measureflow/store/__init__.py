"""Run and sweep folders. Nothing here imports JAX, and nothing is ever pickled."""

from measureflow.store.saved import SavedRun, SavedSweep, load

__all__ = ["SavedRun", "SavedSweep", "load"]
