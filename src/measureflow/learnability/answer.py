"""What ``check`` returns."""

import dataclasses
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from measureflow.learnability.explanation import as_html, as_text
from measureflow.learnability.notation import write_exactly

Verdict = Literal["learnable", "not_learnable", "undecided"]
Vectors = tuple[tuple[Fraction, ...], ...]


class Stage(NamedTuple):
    """A direction that the first layer gains, and the order in time at which it does.

    ``order`` is None with no Taylor test, and ``direction`` where it is too long to compute.
    """

    order: int | None
    direction: str | None


class Hypotheses(NamedTuple):
    """``bounded``: with two derivatives, as the lower bound asks. ``smooth``: at 0."""

    bounded: bool
    smooth: bool


class SubspaceTest(NamedTuple):
    """The test of a user's subspace: its floor if it is reflective, else a direction that moves."""

    basis: Vectors
    reflective: bool
    inside_V: bool
    loss_floor: Fraction | None
    witness: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Learnability:
    """A verdict with its evidence. It prints in plain words, and its numbers are exact.

    Vectors list their entries in the order of ``variables``. Losses are ``E(h - f)^2 / 2``.
    """

    target: str
    activation: str
    variables: tuple[str, ...]
    verdict: Verdict
    dim_V: int
    V_basis: Vectors
    dim_S: int
    S_basis: Vectors
    zero_network_loss: Fraction
    loss_floor: Fraction
    learnable_part: str
    plain_network_floor: Fraction
    unseen_degrees: tuple[int, ...]
    taylor_rank: int | None
    taylor_rank_orders: tuple[int, ...]
    taylor_cap_hit: bool
    taylor_order_searched: int | None
    taylor_coeffs_t1_to_t5: Vectors | None
    learning_order: tuple[Stage, ...]
    information_exponent: int | None
    leap: int
    iso_leap: int
    cube_msp: bool
    hypotheses: Hypotheses
    subspace: SubspaceTest | None

    def to_dict(self) -> dict[str, Any]:
        """The object that ``check --json`` prints. Exact numbers are strings such as ``"1/4"``."""
        fields = dataclasses.fields(self)
        return {"format": 1} | {field.name: _plain(getattr(self, field.name)) for field in fields}

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def _plain(value: Any) -> Any:
    if isinstance(value, Fraction):
        return write_exactly(value)
    if isinstance(value, Stage | Hypotheses | SubspaceTest):
        return {name: _plain(item) for name, item in value._asdict().items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
