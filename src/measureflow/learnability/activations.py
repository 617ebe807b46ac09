"""What the tests need to know of an activation: its degrees and its exact derivatives at 0."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flint import fmpq, fmpq_poly

from measureflow.errors import InputError
from measureflow.learnability.limits import TooLargeError
from measureflow.learnability.notation import write_polynomial
from measureflow.learnability.parser import read_polynomial

DEFAULT_ACTIVATION = "sin+cos"


@dataclass(frozen=True)
class ExactActivation:
    """``derivative(k)`` serves ``k >= 1``. A part that is absent has degree -1."""

    name: str
    derivative: Callable[[int], fmpq] | None
    bounded: bool
    even_degree: float = math.inf
    odd_degree: float = math.inf
    coefficients: tuple[fmpq, ...] | None = None

    @property
    def degree(self) -> float:
        return max(self.even_degree, self.odd_degree)

    def acts_on(self, degree: int) -> bool:
        """Whether a neuron with no bias can have a Hermite component of this degree."""
        return degree <= (self.odd_degree if degree % 2 else self.even_degree)


def _riccati(slope: list[int], start: fmpq) -> Callable[[int], fmpq]:
    """Derivatives at 0 of the solution of ``y' = slope(y)``, ``y(0) = start``."""

    @functools.cache
    def derivatives(count: int) -> list[fmpq]:
        values, in_y = [], fmpq_poly([0, 1])
        for _ in range(count):
            values.append(in_y(start))
            in_y = in_y.derivative() * fmpq_poly(slope)
        return values

    return lambda k: derivatives(1 << k.bit_length())[k]


def _erf(k: int) -> fmpq:
    # Without the factor 2 / sqrt(pi), which only rescales time.
    return fmpq(k % 2 * (-1) ** (k // 2) * math.perm(k - 1, k // 2))


_sigmoid = _riccati([0, 1, -1], fmpq(1, 2))

NAMED = {
    activation.name: activation
    for activation in (
        ExactActivation("sin+cos", lambda k: fmpq((-1) ** (k // 2)), True),
        ExactActivation("sigmoid", _sigmoid, True, even_degree=0),
        ExactActivation("shifted_sigmoid", _riccati([0, 1, -1], fmpq(2, 3)), True),
        ExactActivation("tanh", _riccati([1, 0, -1], fmpq(0)), True, even_degree=-1),
        ExactActivation("softplus", lambda k: _sigmoid(k - 1), False, odd_degree=1),
        ExactActivation("exp", lambda k: fmpq(1), False),
        ExactActivation("cos", lambda k: fmpq((1, 0, -1, 0)[k % 4]), True, odd_degree=-1),
        ExactActivation("erf", _erf, True, even_degree=-1),
        ExactActivation("relu", None, False, odd_degree=1),
    )
}
_SPELLINGS = {name.replace("_", ""): name for name in NAMED} | {"cos+sin": "sin+cos"}


def read_activation(source: Any) -> ExactActivation:
    """A named activation, in any letter case, or a polynomial in ``x``."""
    choices = f"Use one of {', '.join(NAMED)}, or a polynomial in x such as (1+x)^3."
    if isinstance(source, str):
        spelling = re.sub(r"[\s_-]", "", source.lower()).replace("(x)", "")
        if spelling in _SPELLINGS and not source.lstrip().startswith("-"):
            return NAMED[_SPELLINGS[spelling]]
        if set(re.findall(r"[a-z]", spelling.replace("he", ""))) - set("xze"):
            raise InputError(f"Unknown activation {source[:60]!r}. {choices}")
    try:
        polynomial = read_polynomial(source, "activation")
    except TooLargeError:
        raise
    except InputError as error:
        raise InputError(f"{error}\n{choices}") from None
    if len({i for monomial in polynomial.terms for i in monomial}) > 1:
        raise InputError(f"An activation has one variable, but this one has several. {choices}")
    by_power = {len(monomial): c for monomial, c in polynomial.terms.items()}
    even, odd = (max((k for k in by_power if k % 2 == r), default=-1) for r in (0, 1))
    return ExactActivation(
        write_polynomial({(0,) * k: c for k, c in by_power.items()}, ["x"]),
        lambda k: by_power[k] * math.factorial(k) if k in by_power else fmpq(0),
        max(even, odd) <= 0,
        even,
        odd,
        tuple(by_power.get(k, fmpq(0)) for k in range(max(even, odd, 0) + 1)),
    )
