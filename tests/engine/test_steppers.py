import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measureflow as mf

pytestmark = pytest.mark.usefixtures("float64")


def potential(measure):
    return measure.expect(lambda p: (p["x"] @ p["x"] + p["y"] ** 2) / 2)


def cloud(size=6, weights=None):
    random = np.random.default_rng(0)
    return mf.Measure.of(
        {"x": random.normal(size=(size, 2)), "y": random.normal(size=size)}, weights
    )


def end(stepper, start, steps):
    return mf.run(mf.Flow(potential, stepper), start, steps=steps)


@pytest.mark.parametrize("start", [(6, None), (60, None), (6, np.arange(1.0, 7))])
def test_one_step_size_serves_every_width_and_weighting(start):
    start = cloud(*start)
    result = end(mf.GradientDescent(0.1, weight_decay=0.5), start, 7)
    np.testing.assert_allclose(result.measure.particles["x"], 0.85**7 * start.particles["x"])
    assert result.metrics["time"] == pytest.approx(0.7)


def test_layers_follow_their_own_schedules():
    rates = {"x": mf.Piecewise([0, 3], [2.0, 0.0]), "y": 0.5}
    start = cloud()
    moved = end(mf.GradientDescent(0.1, schedule=mf.Cosine(8, 0), layer_rates=rates), start, 10)
    factor = 0.1 * (1 + np.cos(np.pi * np.arange(8) / 8)) / 2
    for layer, shrink in (("x", 1 - 2 * factor[:3]), ("y", 1 - 0.5 * factor)):
        expected = shrink.prod() * start.particles[layer]
        np.testing.assert_allclose(moved.measure.particles[layer], expected)
    assert moved.metrics["time"] == pytest.approx(factor.sum())


@pytest.mark.parametrize(
    ("stepper", "b1", "b2"),
    [
        (mf.Adam(0.05), 0.9, 0.999),
        (mf.Adam(0.05, betas=(0, 0.5)), 0, 0.5),
        (mf.Muon(0.05), 0.97, 0.999),  # on particles
        (mf.OptaxStepper(optax.adam(0.05)), 0.9, 0.999),
    ],
)
def test_adam_follows_its_recurrence(stepper, b1, b2):
    start = cloud()
    x, first, second = np.asarray(start.particles["x"]), 0, 0
    for t in range(1, 11):
        first, second = b1 * first + (1 - b1) * x, b2 * second + (1 - b2) * x**2
        x = x - 0.05 * first / (1 - b1**t) / (np.sqrt(second / (1 - b2**t)) + 1e-8)
    np.testing.assert_allclose(end(stepper, start, 10).measure.particles["x"], x, rtol=1e-9)


def test_polyaks_step_is_that_of_l2_mu():
    start = cloud(6, np.arange(1.0, 7))
    raised = mf.Flow(lambda m: 3 + potential(m), mf.OptaxStepper(optax.polyak_sgd(f_min=3)))
    moved = mf.run(raised, start, steps=2).measure
    np.testing.assert_allclose(moved.particles["x"], start.particles["x"] / 4)


def test_optimisers_see_the_loss_and_can_search_along_it():
    start, search = cloud(6, np.arange(1.0, 7)), optax.scale_by_backtracking_linesearch
    # Of the steps 8, 4, 2 and 1, only the last meets Armijo's condition, and it ends at 0.
    armijo = optax.chain(optax.sgd(8.0), search(9, slope_rtol=0.4, decrease_factor=0.5))
    assert end(mf.OptaxStepper(armijo), start, 1).loss == pytest.approx(0, abs=1e-20)
    assert end(mf.OptaxStepper(optax.lbfgs()), start, 8).loss < 1e-12
    watched = optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau())
    memory = end(mf.OptaxStepper(watched), start, 1).state.memory
    assert memory[1].best_value == pytest.approx(float(potential(start)))


def test_a_newborn_gets_no_momentum_and_the_survivors_second_moment():
    state = end(mf.Adam(0.05), cloud(), 3).state
    reborn = np.arange(6) < 2
    memory = mf.Adam(0.05).after_jump(None, state.memory, jnp.asarray(reborn))
    first, second = memory.mu.particles["x"], memory.nu.particles["x"]
    assert not first[reborn].any()
    np.testing.assert_array_equal(first[~reborn], state.memory.mu.particles["x"][~reborn])
    np.testing.assert_allclose(second[0], state.memory.nu.particles["x"][~reborn].mean(0))


def test_step_is_pure_and_can_be_jitted_and_vmapped():
    flow, start = mf.Flow(potential, mf.GradientDescent(0.25)), cloud()
    states = jax.jit(jax.vmap(flow.init, (None, 0)))(start, jax.random.split(jax.random.key(0)))
    states = jax.jit(jax.vmap(flow.step))(states)
    np.testing.assert_allclose(states.measure.particles["y"][1], 0.75 * start.particles["y"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: mf.Adam(-1), "step_size must be a finite number above 0"),
        (lambda: mf.Adam(1, betas=0.9), "betas must be two"),
        (lambda: mf.Adam(1, reaction_rate=-1), "reaction_rate"),
        (lambda: mf.Flow(potential, mf.Adam(1), events=[mf.Every(1)]), "list of Events"),
        (lambda: mf.Adam("fast"), "step_size"),
        (lambda: mf.Piecewise([1, 2], [1, 1]), "begin at 0"),
        (lambda: end(mf.Adam(1, layer_rates={"z": 1}), cloud(), 1), r"\['z'\].*\['x', 'y'\]"),
        (lambda: mf.Measure.of({"a": np.ones(3), "b": np.ones(4)}), "leading axis"),
        (lambda: mf.Measure.of(np.ones(2), [1, 0]), "positive"),
        (lambda: mf.Flow(potential, optax.adam(1)), "must be a Stepper"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(mf.InputError, match=words):
        make()


@pytest.mark.parametrize("shape", [(4, 7), (3, 9, 5)])
def test_muon_evens_out_the_singular_values_of_a_heads_momentum(shape):
    slopes, stepper = np.random.default_rng(0).normal(size=(2, *shape)), mf.Muon(0.1)
    position = mf.Position(jnp.zeros(1), {"matrices": jnp.zeros(shape), "vector": jnp.zeros(2)})
    memory = stepper.init(position)
    for slope in slopes:
        gradient = position._replace(head={"matrices": slope, "vector": np.array([3, -1e-3])})
        direction, memory = stepper.direction(gradient, memory, position)
    left, _, right = np.linalg.svd(0.97**2 * slopes[0] + 1.97 * slopes[1], full_matrices=False)
    inner = left.mT @ direction.head["matrices"] @ right.mT / (0.2 * max(shape[-2:]) ** 0.5)
    values = np.diagonal(inner, axis1=-2, axis2=-1)
    np.testing.assert_allclose(inner, values[..., None] * np.eye(values.shape[-1]), atol=1e-5)
    assert np.all((values > 0.68) & (values < 1.21))
    np.testing.assert_allclose(direction.head["vector"], [1, -1], rtol=1e-4)
