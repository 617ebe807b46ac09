import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureflow as mf
from measureflow.icl import FeatureRisk, Teacher


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "softplus", "bias": True},
        {"activation": jnp.sin, "inputs": mf.icl.Uniform(5)},
        {"inputs": mf.icl.Rows(np.random.default_rng(0).exponential(size=(50, 5)))},
        {"inputs": mf.icl.Sampler(lambda key, count: jax.random.laplace(key, (count, 5)))},
    ],
)
def test_random_teachers_are_white_under_their_inputs(options):
    teacher = Teacher.random(5, 3, **options)
    draw = jax.jit(lambda: teacher(teacher.inputs.sample(jax.random.key(1), 200_000, jnp.float32)))
    features = np.asarray(draw())
    np.testing.assert_allclose(features.T @ features / len(features), np.eye(3) / 3, atol=0.015)


def test_the_affine_loss_is_what_an_affine_map_leaves():
    teacher = Teacher.from_function(lambda x: jnp.stack([x[:, 0] ** 2, 2 * x[:, 1]], 1), 3)
    # x^2 has mean 1, which an affine map captures, and variance 2, which it does not.
    assert teacher.affine_loss(2) == pytest.approx(1, rel=0.04)
    assert teacher.affine_loss(1) == pytest.approx(1.5, rel=0.04)


def test_a_small_loss_is_reported_exactly_in_a_float32_run():
    teacher = Teacher.random(5, 2)
    nearly = teacher.neurons | {"w": teacher.neurons["w"] * 1.0005}
    start = mf.Measure.of(nearly)
    reported = mf.run(mf.Flow(FeatureRisk(teacher), mf.Adam(1)), start, steps=0).loss
    x = np.random.default_rng(0).normal(size=(200_000, 5))
    h, truth = (1 / (1 + np.exp(-x @ n["w"].T)) @ n["a"] / 20 for n in (nearly, teacher.neurons))
    assert reported == pytest.approx(np.linalg.lstsq(h, truth)[1].sum() / 400_000, rel=0.05)
    assert reported < 1e-7


def test_collapsed_features_are_refused_with_advice():
    risk = FeatureRisk(Teacher.random(5, 2))
    same = mf.Measure.of({"a": np.ones((20, 2)), "w": np.ones((20, 5))})
    with pytest.raises(mf.ComputationError, match=r"collapsed.*more varied neurons"):
        mf.run(mf.Flow(risk, mf.Adam(1)), same, steps=5)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Teacher.random(5, 3, width=2), "width"),
        (lambda: Teacher.random(5, 3, activation="sigmoidal"), "Unknown activation"),
        (lambda: Teacher.from_arrays(np.ones((4, 2)), np.ones((3, 5))), r"'w': \(3, 5\)"),
        (lambda: Teacher.from_function(lambda x: x.sum(), 3), "returned shape"),
        (lambda: Teacher.from_function(lambda x: np.sin(x), 3), "jax.numpy"),
        (lambda: Teacher.from_function(lambda x: jnp.log(x), 3), "finite"),
        (lambda: FeatureRisk(Teacher.random(5, 2), prompt_length=2), "prompt_length"),
        (lambda: FeatureRisk(Teacher.random(5, 2), prompt_length=10**12), "GB of memory"),
        (lambda: FeatureRisk(Teacher.random(5, 2), expectation="exact", bias=True), "biases"),
        (
            lambda: FeatureRisk(
                Teacher.random(5, 2, inputs=mf.icl.Uniform(5)), expectation="exact"
            ),
            "not Gaussian",
        ),
        (
            lambda: FeatureRisk(Teacher.random(5, 2, activation="softplus"), expectation="exact"),
            "activation is not one of",
        ),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(mf.InputError, match=words):
        make()


def test_an_unwhitened_teacher_keeps_its_neurons_and_has_a_trace_of_one():
    teacher = Teacher.random(5, 3, whiten=False)
    lengths = np.linalg.norm(teacher.neurons["a"], axis=1)
    np.testing.assert_allclose(lengths, lengths[0])
    measured = Teacher.from_arrays(**teacher.neurons).covariance
    np.testing.assert_allclose(teacher.covariance, measured, atol=1e-9)
    assert np.trace(measured) == pytest.approx(1)


def test_a_white_start_has_features_of_one_variance():
    risk = FeatureRisk(Teacher.random(5, 3))
    neurons = jax.device_get(jax.jit(lambda: risk.white_prior(jax.random.key(0), 50))())
    variances = np.linalg.eigvalsh(Teacher.from_arrays(**neurons).covariance)
    assert variances[-1] < 1.1 * variances[0]
    raw = Teacher.from_arrays(**jax.device_get(risk.prior(jax.random.key(0), 50))).covariance
    assert variances.sum() == pytest.approx(np.trace(raw), rel=0.05)
