"""A whole search trains twenty networks, and each new shape compiles. Most tests need neither."""

import contextlib

import pytest
from threadpoolctl import threadpool_limits

from measureflow.fewshot.training import selection, trainer
from measureflow.fewshot.training.candidates import candidates_for

_ROUND_UP = trainer.round_up


@pytest.fixture(scope="module", autouse=True)
def one_width():
    """Pad every table here to 16 inputs, so that they share a compiled step."""
    # BLAS threads only spin on matrices this small.
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setattr(trainer, "round_up", lambda count, step: _ROUND_UP(count, max(step, 16)))
        yield


@pytest.fixture(scope="session")
def small_search():
    @contextlib.contextmanager
    def search(candidates=("flexible",)):
        """Only the named candidates, of any family, on one fold."""

        def named(*table):
            return [c for c in candidates_for(*table) if c.name.partition(",")[0] in candidates]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(selection, "candidates_for", named)
            patch.setattr(selection, "_ENOUGH_HELD_OUT", 1)
            patch.setattr(selection, "_EPISODES", 60)
            yield

    return search


@pytest.fixture(autouse=True)
def small_by_default(small_search):
    with small_search():
        yield
