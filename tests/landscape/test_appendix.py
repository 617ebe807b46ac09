"""Instances of the bounds in Kim & Suzuki's section 5 and appendices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureflow as mf
from measureflow import landscape
from measureflow.icl import FeatureRisk, NeuronPrior, Teacher

pytestmark = pytest.mark.usefixtures("float64")

D, K, COUNT, GAMMA = 3, 2, 8, 0.1


def neurons(seed):
    return jax.device_get(NeuronPrior(D, K)(jax.random.key(seed), COUNT))


def joined(first, second):
    return {name: np.concatenate([first[name], second[name]]) for name in first}


def exact_risk():
    return FeatureRisk(Teacher.from_arrays(**neurons(0), activation="erf"), expectation="exact")


def rows(particles):
    return np.hstack([particles["a"], particles["w"]])


def test_a_homotopys_slope_and_curvature_bound_the_flows():
    # A share of the measure lies on the teacher's neurons, as birth-death would have it.
    risk, saddle = mf.icl.exact_saddle(K, width=COUNT)
    true = risk.teacher.neurons
    true = {"a": np.tile(np.sign(true["a"]), (2, 1)), "w": np.tile(true["w"], (2, 1))}
    cloud = joined(saddle.particles, true)
    weights = np.repeat([1 - GAMMA, GAMMA], COUNT) / COUNT
    measure = mf.Measure.of(cloud, weights)
    speeds = rows(landscape.velocity(risk, measure))
    least = landscape.spectrum(risk, measure, "kernel").least.value

    def along(s, other):
        return risk.loss(mf.Measure(cloud, (1 - s) * weights + s * other), None, None)

    both = jax.jit(jax.value_and_grad(jax.grad(along)))
    others = [np.repeat([0, 1], COUNT) / COUNT, *np.random.default_rng(0).dirichlet([0.3] * 16, 20)]
    slopes, curvatures = np.transpose([both(0.0, other) for other in others])
    chi_squared = np.sum(np.square(others) / weights, axis=1) - 1
    assert slopes[0] < 0
    assert curvatures[0] < 0
    fall = weights @ np.sum(speeds**2, axis=1)
    assert fall >= GAMMA * slopes[0] ** 2
    assert np.all(fall >= slopes**2 / chi_squared)
    assert np.all(least <= curvatures / chi_squared)


def test_the_flow_is_a_curve_with_that_velocity():
    risk, start = exact_risk(), mf.Measure.of(neurons(1))
    flow = mf.Flow(risk, mf.GradientDescent(1e-4))
    result = mf.run(flow, start, steps=400)
    losses, velocity = result.history["loss"], landscape.velocity(risk, start)

    def miss(steps):
        later = mf.run(flow, start, steps=steps).measure
        pushed = jax.tree.map(lambda x, v: x + 1e-4 * steps * v, start.particles, velocity)
        return landscape.wasserstein(later, start.moved_to(pushed)) / steps

    assert miss(20) < miss(80) / 3
    # The flow's action is the loss that it sheds. So short a path has the least action there is.
    action = 0.04 * (losses[0] - losses[-1])
    assert landscape.wasserstein(start, result.measure) ** 2 == pytest.approx(action, rel=1e-3)


def test_a_path_meets_at_most_k_singular_covariances():
    risk, first = exact_risk(), neurons(1)
    cloud = joined(first, first | {"a": -first["a"] * [1, 3]})
    shares = np.linspace(0, 1, 101)

    def determinant(s):
        measure = mf.Measure(cloud, jnp.repeat(jnp.stack([1 - s, s]), COUNT) / COUNT)
        return jnp.linalg.det(risk.moments(measure, None).student)

    determinants = jax.jit(jax.vmap(determinant))(shares)
    assert shares[determinants < 1e-12 * determinants.max()] == pytest.approx([0.25, 0.5])


def test_a_contraction_of_the_features_is_a_mixture_of_rotations():
    own, x = neurons(1), np.random.default_rng(0).normal(size=(5, D))
    contraction = np.array([[0.3, -0.5], [0.1, 0.6]])
    left, values, right = np.linalg.svd(contraction)
    signs = np.array([*itertools.product([1, -1], repeat=K)])
    turned = np.vstack([own["a"] @ (left * sign @ right).T for sign in signs])
    shares = np.prod((1 + signs * values) / 2, axis=1)
    mixture = mf.Measure.of({"a": turned, "w": np.tile(own["w"], (4, 1))}, shares.repeat(COUNT))
    network = mf.Network("tanh")
    np.testing.assert_allclose(network(mixture, x), network(mf.Measure.of(own), x) @ contraction.T)


def test_features_are_lipschitz_in_the_wasserstein_distance():
    network, x = mf.Network("tanh"), np.random.default_rng(0).normal(size=(50, D))
    first, second = (mf.Measure.of(neurons(seed)) for seed in (1, 2))
    gaps = np.linalg.norm(network(first, x) - network(second, x), axis=1)
    bounds = np.sqrt(K + K * np.sum(x**2, axis=1)) * landscape.wasserstein(first, second, 1)
    assert np.all((gaps > 0) & (gaps <= bounds))


def test_a_relu_network_has_a_twin_whose_neurons_are_equally_large():
    own, x = neurons(1), np.random.default_rng(0).normal(size=(5, D))
    sizes = np.linalg.norm(own["w"], axis=1)  # each a has length 1
    twin = mf.Measure.of(own | {"w": own["w"] * (sizes.mean() / sizes)[:, None]}, sizes)
    network = mf.Network("relu")
    np.testing.assert_allclose(network(twin, x), network(mf.Measure.of(own), x))


def test_a_sample_nears_its_law_at_the_rate_of_its_dimension():
    random, counts = np.random.default_rng(0), np.array([32, 128, 512])

    def distance(count):
        return landscape.wasserstein(*map(mf.Measure.of, random.uniform(size=(2, count, 4))), 1)

    means = [np.mean([distance(count) for _ in range(4)]) for count in counts]
    assert np.polyfit(np.log(counts), np.log(means), 1)[0] == pytest.approx(-1 / 4, abs=0.05)


def test_smooth_features_are_learned_by_relu_neurons_with_biases():
    teacher = Teacher.from_function(lambda x: jnp.hstack([jnp.cos(2 * x), jnp.sin(2 * x)]), 1)
    risk = FeatureRisk(teacher, activation="relu", bias=True, prompt_length=128)
    flow = mf.Flow(risk, mf.Adam(0.05, schedule=mf.Cosine(600)))
    result = mf.run(flow, risk.prior, particles=32, steps=600, record_every=600)
    assert result.loss < teacher.affine_loss(2) / 30
