"""Subspaces of Q^n, held as bases in reduced row echelon form, so equal spaces compare equal."""

from collections.abc import Iterable, Sequence
from itertools import compress, islice

from flint import fmpq, fmpq_mat

from measureflow.learnability.limits import Budget

Vector = dict[int, fmpq]
"""The entries that are not zero, by coordinate."""

Basis = list[Vector]


def span(vectors: Iterable[Vector], budget: Budget) -> Basis:
    """The reduced row echelon basis of the span."""
    rows = [vector for vector in vectors if vector]
    columns = sorted({i for vector in rows for i in vector})
    position = {i: place for place, i in enumerate(columns)}
    basis: Basis = []
    waiting = iter(rows)
    while len(basis) < len(columns) and (more := list(islice(waiting, 2 * len(columns)))):
        matrix = fmpq_mat(len(basis) + len(more), len(columns))
        for row, vector in enumerate(basis + more):
            budget.spend(len(vector) * min(len(vector), matrix.nrows()) * _words(vector) / 20)
            for i, entry in vector.items():
                matrix[row, position[i]] = entry
        reduced, rank = matrix.rref()
        basis = [
            {i: entry for i, entry in zip(columns, row, strict=True) if entry}
            for row in reduced.tolist()[:rank]
        ]
    return basis


def complement(basis: Basis, dimension: int) -> Basis:
    """Some basis of all that is orthogonal to ``basis``, which is in reduced row echelon form."""
    pivots = {min(row): row for row in basis}
    return [
        {free: fmpq(1)} | {pivot: -row[free] for pivot, row in pivots.items() if free in row}
        for free in range(dimension)
        if free not in pivots
    ]


def difference(outer: Basis, inner: Basis, dimension: int, budget: Budget) -> Basis:
    """The part of ``outer`` that is orthogonal to ``inner``."""
    if len(inner) == len(outer):
        return []
    excluded = span(complement(outer, dimension) + inner, budget)
    return span(complement(excluded, dimension), budget)


def dot(left: Vector, right: Vector) -> fmpq:
    return sum((entry * right[i] for i, entry in left.items() if i in right), fmpq(0))


def combine(factors: Iterable[fmpq], vectors: Sequence[Vector]) -> Vector:
    total: Vector = {}
    for factor, vector in zip(factors, vectors, strict=True):
        if factor:
            for i, entry in vector.items():
                total[i] = total.get(i, 0) + factor * entry
    return {i: entry for i, entry in sorted(total.items()) if entry}


def primitive(vector: Vector) -> Vector:
    """The multiple with coprime whole entries, the first of them positive."""
    divisor = fmpq(0)
    for entry in vector.values():
        divisor = divisor.gcd(entry)
    divisor *= 1 if vector[min(vector)] > 0 else -1
    return {i: entry / divisor for i, entry in vector.items()}


def orthogonalise(vectors: Iterable[Vector], budget: Budget) -> Basis:
    """Gram-Schmidt without square roots: orthogonal, but not of unit length."""
    basis: Basis = []
    lengths: list[fmpq] = []
    for vector in vectors:
        factors = [-dot(vector, b) / length for b, length in zip(basis, lengths, strict=True)]
        used = list(compress(basis, factors))
        budget.spend(10 * sum(len(b) * _words(b) for b in used))
        if rest := combine([*factors, fmpq(1)], [*basis, vector]):
            basis.append(primitive(rest))
            lengths.append(dot(basis[-1], basis[-1]))
    return basis


def _words(vector: Vector) -> float:
    """The cost of arithmetic on these entries, against that on small numbers."""
    return (1 + vector[max(vector)].height_bits() / 200) ** 1.5
