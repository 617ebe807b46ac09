"""Known answers: the reference cases, and families whose answers follow by hand."""

import json
from fractions import Fraction
from pathlib import Path

import pytest

from measureflow import InputError, check

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())


def staircase(steps):
    return " + ".join("*".join(f"z{i + 1}" for i in range(k + 1)) for k in range(steps))


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"{case['target'][:30]}|{case['activation']}"
)
def test_every_field_of_a_reference_case(case):
    expected = dict(case)
    answer = check(expected.pop("target"), expected.pop("activation")).to_dict()
    assert {field: answer[field] for field in expected} == expected


@pytest.mark.parametrize("steps", [2, 5, 7, 20, 40])
def test_the_staircase_gains_a_direction_at_each_power_of_two(steps):
    answer = check(staircase(steps), "shifted_sigmoid")
    assert answer.verdict == "learnable"
    assert answer.learning_order == tuple((2**k, f"z{k + 1}") for k in range(steps))


def test_a_chain_of_degree_four_in_twenty_variables():
    chain = staircase(3) + "".join(f" + z{i}*z{i + 1}*z{i + 2}*z{i + 3}" for i in range(1, 18))
    orders = [1, 2, 4]
    while len(orders) < 20:
        orders.append(1 + sum(orders[-3:]))
    assert check(chain).taylor_rank_orders == tuple(orders)


def test_a_quadratic_reaches_one_direction_for_each_distinct_eigenvalue():
    # The Krylov space of the linear part. These sizes take the routes that work modulo a prime.
    def quadratic(eigenvalues):
        return " + ".join(f"z{i} + {value}*z{i}^2" for i, value in enumerate(eigenvalues, 1))

    assert check(quadratic(range(1, 41))).taylor_rank_orders == tuple(range(1, 41))
    tied = check(quadratic([*range(1, 31), 30]))
    assert (tied.dim_S, tied.taylor_rank, tied.loss_floor) == (1, 30, 30**2)
    assert tied.S_basis == ((*[0] * 29, 1, -1),)


def test_a_high_power_in_the_activation_raises_the_cap():
    assert check("z1 + z1*z2", "x + x^30").taylor_rank_orders == (1, 30)


def test_a_cap_that_was_hit_is_reported():
    capped = check(staircase(5), max_order=10)
    assert (capped.verdict, capped.taylor_rank_orders) == ("undecided", (1, 2, 4, 8))
    assert (capped.taylor_cap_hit, capped.taylor_order_searched) == (True, 10)
    assert "lower bound" in " ".join(str(capped).split())
    assert not check(staircase(5), max_order=16).taylor_cap_hit


def test_a_confined_flow_hits_the_cap_and_a_parity_obstacle_does_not():
    confined = CASES[-2]
    assert check(confined["target"], confined["activation"]).taylor_order_searched >= 24
    assert not check("z1 + z1*z2", "sigmoid").taylor_cap_hit


def test_relu_has_floors_but_no_taylor_test():
    answer = check("z1 + z1*z2 + z1*z2*z3", "relu")
    assert (answer.verdict, answer.taylor_rank) == ("undecided", None)
    assert (answer.loss_floor, answer.plain_network_floor) == (0, Fraction(1, 2))
    assert answer.hypotheses == (False, False)
    assert check("z1*z2", "relu").verdict == "not_learnable"


def test_the_learnable_part_is_the_conditional_mean():
    part = check("z1 + z2 + z1*z2").learnable_part
    assert check(part).target == check("z1 + z2 + (z1 + z2)^2/4 - 1/2").target
    assert check("z1 + z1*z2^2").learnable_part == "2*z1"


@pytest.mark.parametrize(
    "subspace", ["z1 - z2", "1,-1", "1 -1", "(-2, 2)", [1, -1], [[0.5, -0.5]], ["z2-z1", "z1-z2"]]
)
def test_a_named_subspace_in_each_spelling(subspace):
    tested = check("z1 + z2 + z1*z2", subspace=subspace).subspace
    assert tested == (((1, -1),), True, True, Fraction(1, 4), None)


def test_part_of_a_reflective_subspace_need_not_be_reflective():
    assert check("z1*z2", subspace="z1; z2").subspace.reflective
    assert check("z1*z2", subspace="z1 + z2").subspace.loss_floor == Fraction(1, 4)
    tested = check("z1*z2", subspace="z1").subspace
    assert (tested.reflective, tested.witness) == (False, "z1")
    assert not check("z1 + 0*z2", subspace="z2").subspace.inside_V


@pytest.mark.parametrize(
    ("subspace", "cause"),
    [("z1^2", "not linear"), ("z9", "names z9"), ("1,2,3", "3 entries"), ("0,0", "empty")],
)
def test_a_bad_subspace(subspace, cause):
    with pytest.raises(InputError, match=cause):
        check("z1*z2", subspace=subspace)
