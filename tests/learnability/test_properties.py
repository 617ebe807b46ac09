"""Random targets: invariance, and agreement with quadrature, SymPy and brute force."""

import itertools
import math
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import sympy

from measureflow import check
from measureflow.learnability.activations import NAMED
from measureflow.learnability.leaps import leap

ACTIVATIONS = [*NAMED, "(1+x)^2", "x + x^3"]
Z = sympy.symbols("z1:4")
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
GRID = np.array(list(itertools.product(NODES, repeat=3)))
MASS = np.prod(list(itertools.product(WEIGHTS / WEIGHTS.sum(), repeat=3)), axis=1)


def random_target(seed):
    """Few terms and repeated coefficients, so that symmetries are common."""
    draw = random.Random(seed)
    terms = [f"z{i}" for i in draw.sample([1, 2, 3], draw.randint(1, 2))]
    for _ in range(draw.randint(1, 3)):
        factors = "*".join(f"z{draw.randint(1, 3)}" for _ in range(draw.randint(2, 4)))
        terms.append(f"{draw.choice([1, 1, -1, 2])}*{factors}")
    return " + ".join([*terms, "0*z3"]), ACTIVATIONS[seed % len(ACTIVATIONS)]


def rotated(target, size, seed):
    """Through the Cayley transform of a random skew matrix."""
    draw = random.Random(seed)
    upper = sympy.Matrix(size, size, lambda i, j: draw.randint(-3, 3) if i < j else 0)
    rotation = (sympy.eye(size) - upper + upper.T) * (sympy.eye(size) + upper - upper.T).inv()
    forms = rotation * sympy.Matrix(sympy.symbols(f"z1:{size + 1}"))
    return re.sub(r"z(\d)", lambda match: f"({forms[int(match[1]) - 1]})", target)


def invariants(answer):
    fields = "verdict dim_V dim_S loss_floor plain_network_floor taylor_rank_orders iso_leap"
    return [getattr(answer, field) for field in [*fields.split(), "information_exponent"]]


def as_function(text):
    expression = sympy.lambdify(Z, sympy.sympify(text))
    return lambda z: expression(*np.moveaxis(z, -1, 0)) + np.zeros(z.shape[:-1])


def projector(basis):
    rows = np.array(basis, float).reshape(-1, 3)
    return np.linalg.pinv(rows) @ rows if len(rows) else np.zeros((3, 3))


def test_the_random_targets_meet_every_verdict():
    verdicts = [check(*random_target(seed)).verdict for seed in range(44)]
    assert min(map(verdicts.count, ("learnable", "not_learnable", "undecided"))) >= 4


@pytest.mark.parametrize("seed", range(44))
def test_rotations_and_unused_variables_change_nothing(seed):
    target, activation = random_target(seed)
    answer = check(target, activation)
    spread = re.sub(r"z(\d)", lambda match: f"z{3 * int(match[1])}", target) + " + 0*y"
    for other in (spread, rotated(target, 3, seed), rotated(target, 5, seed)):
        changed = check(other, activation)
        assert invariants(changed) == invariants(answer)
        assert changed.leap <= answer.iso_leap


def test_a_rotated_staircase_keeps_its_orders():
    target = " + ".join("*".join(f"z{i + 1}" for i in range(k + 1)) for k in range(6))
    assert check(rotated(target, 6, 0)).taylor_rank_orders == (1, 2, 4, 8, 16, 32)


@pytest.mark.parametrize("seed", range(44))
def test_the_floor_and_the_learnable_part_agree_with_quadrature(seed):
    target, activation = random_target(seed)
    target = rotated(target, 3, seed)
    answer, h = check(target, activation), as_function(target)
    onto_s, points = projector(answer.S_basis), GRID[::37]
    redrawn = (points - points @ onto_s)[:, None] + GRID @ onto_s
    part = as_function(answer.learnable_part)
    np.testing.assert_allclose(part(points), h(redrawn) @ MASS, atol=1e-8)
    assert MASS @ (h(GRID) - part(GRID)) ** 2 / 2 == pytest.approx(
        float(answer.loss_floor), abs=1e-9
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_reflective_property_as_the_paper_defines_it(seed):
    target, generator = random_target(seed)[0], np.random.default_rng(seed)
    h = as_function(target)

    def pull(basis):
        onto_s = projector(basis)
        v = generator.standard_normal(3) @ (np.eye(3) - onto_s)
        slope = 5 * (0.7 + GRID @ v) ** 4
        return np.abs((MASS * h(GRID) * slope) @ GRID @ onto_s).max()

    assert pull(check(target, "(1+x)^5").S_basis) < 1e-8
    for direction in ([1, 0, 0], [0, 0, 1], [1, -1, 0], [0, 1, -1]):
        tested = check(target, "(1+x)^5", subspace=direction).subspace
        assert tested.reflective == (pull([direction]) < 1e-8)


x = sympy.Symbol("x")
FORMULAS = {
    "sin+cos": sympy.sin(x) + sympy.cos(x),
    "sigmoid": 1 / (1 + sympy.exp(-x)),
    "shifted_sigmoid": 2 / (2 + sympy.exp(-x)),
    "tanh": sympy.tanh(x),
    "softplus": sympy.log(1 + sympy.exp(x)),
    "exp": sympy.exp(x),
    "cos": sympy.cos(x),
    "erf": sympy.erf(x) * sympy.sqrt(sympy.pi) / 2,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_taylor_coefficients_against_picard_iteration_with_gaussian_moments(name):
    ring, t, *z = sympy.ring("t z1 z2", sympy.QQ)
    h = 2 + z[0] - z[1] ** 2 + z[0] * z[1] + z[0] ** 2 * z[1] / 2
    slopes = [FORMULAS[name].diff(x, k + 1).subs(x, 0) / math.factorial(k) for k in range(5)]

    def moment(power):
        return 0 if power % 2 else math.prod(range(1, power, 2))

    def integral_of_mean(p):
        terms = (
            c * moment(i) * moment(j) * t ** (m + 1) / (m + 1)
            for (m, i, j), c in p.terms()
            if m < 5
        )
        return sum(terms, ring(0))

    w = [ring(0), ring(0)]
    for _ in range(5):
        inner = w[0] * z[0] + w[1] * z[1]
        slope = ring(slopes[0]) + sum(ring(slopes[k]) * inner**k for k in range(1, 5))
        w = [integral_of_mean(coordinate * h * slope) for coordinate in z]
    expected = tuple(tuple(Fraction(str(p.coeff(t**m))) for p in w) for m in range(1, 6))
    assert check(str(h), name).taylor_coeffs_t1_to_t5 == expected


@pytest.mark.parametrize("seed", range(30))
def test_the_greedy_leap_is_the_least_over_orderings(seed):
    draw = random.Random(seed)
    terms = [tuple(sorted(draw.choices(range(6), k=draw.randint(1, 5)))) for _ in range(5)]

    def cost(order):
        return max(
            sum(all(i not in old for old in order[:k]) for i in new) for k, new in enumerate(order)
        )

    assert leap(terms) == min(map(cost, itertools.permutations(terms)))
