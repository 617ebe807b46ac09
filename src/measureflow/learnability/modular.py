"""Arithmetic modulo a prime, where numbers never grow. A rank can only come out lower there."""

import math
import random

from flint import fmpq, nmod, nmod_mat

from measureflow.learnability import algebra
from measureflow.learnability.algebra import Terms
from measureflow.learnability.subspaces import Basis

PRIME = 2**62 - 57
_SHORT = 2**24  # the largest numerator or denominator that is recognised from its residue


def residue(value: fmpq) -> nmod:
    """Raises ``ZeroDivisionError`` if the prime divides the denominator."""
    return nmod(value.p, PRIME) / nmod(value.q, PRIME)


def walk(transform: Terms, steps: int) -> list[list[nmod]]:
    """The echelon basis of a path of gradient steps from 0, which cannot leave the closure."""
    if any(c.q % PRIME == 0 for c in transform.values()):
        return []
    slopes = [
        (monomial, [(i, residue(c)) for i, c in vector.items()])
        for monomial, vector in algebra.gradient(transform).items()
    ]
    size = 1 + max(i for monomial in transform for i in monomial)
    path, lengths = [[nmod(0, PRIME)] * size], random.Random(0)
    for _ in range(steps):
        point, length = list(path[-1]), nmod(lengths.randrange(PRIME), PRIME)
        for monomial, vector in slopes:
            value = math.prod((path[-1][i] for i in monomial), start=length)
            for i, c in vector:
                point[i] += c * value
        path.append(point)
    reduced, rank = nmod_mat(path, PRIME).rref()
    return reduced.tolist()[:rank]


def lift(rows: list[list[nmod]]) -> Basis:
    """The vectors of short fractions that have these residues; empty if there are none."""
    basis = [{i: _fraction(int(entry)) for i, entry in enumerate(row) if entry} for row in rows]
    return basis if all(c.q <= _SHORT for vector in basis for c in vector.values()) else []


def _fraction(value: int) -> fmpq:
    # Euclid's algorithm, stopped at the first short remainder.
    previous, current = (PRIME, 0), (value, 1)
    while current[0] > _SHORT:
        quotient = previous[0] // current[0]
        previous, current = current, (previous[0] % current[0], previous[1] - quotient * current[1])
    return fmpq(*current)
