"""Kim & Suzuki's statements, against formulas written out here."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureflow as mf

pytestmark = pytest.mark.usefixtures("float64")
D, K = 6, 3


@pytest.fixture
def teacher(float64):
    return mf.icl.Teacher.random(D, K, activation="erf")


def student(risk, width=16, seed=0):
    return mf.Measure.of(risk.prior(jax.random.key(seed), width))


def features(neurons, x):
    return jax.lax.erf(x @ neurons["w"].T) @ neurons["a"] / len(neurons["a"])


@pytest.mark.parametrize("seed", range(3))
def test_the_prediction_is_the_last_entry_of_full_attention(seed):
    random, n = np.random.default_rng(seed), 9
    h, y, matrix = random.normal(size=(n + 1, K)), random.normal(size=n), random.normal(size=(K, K))
    embedding = np.vstack([h.T, np.append(y, 0)])
    value, key_query = random.normal(size=(2, K + 1, K + 1))  # the paper's stars are arbitrary
    value[K] = np.eye(K + 1)[K]
    key_query[:K, :K], key_query[K, :K], key_query[:K, K] = matrix, 0, 0
    full = value @ embedding @ (embedding.T @ key_query @ embedding) / n
    assert mf.icl.attend(h[:n], y, h[n:], matrix)[0] == pytest.approx(full[K, n])


def test_the_velocity_is_the_gradient_of_the_first_variation(teacher):
    x = np.random.default_rng(0).normal(size=(400, D))

    class OnFixedInputs(mf.icl.FeatureRisk):
        def sample(self, key):
            return x

    risk = OnFixedInputs(teacher)
    start = student(risk)
    h, truth = features(start.particles, x), features(teacher.neurons, x)
    b = np.linalg.lstsq(h, truth)[0].T
    residual = truth - h @ b.T

    def first_variation(neuron):
        return -jnp.mean(residual @ b @ neuron["a"] * jax.lax.erf(x @ neuron["w"]))

    expected = jax.vmap(jax.grad(first_variation))(start.particles)
    moved = mf.run(mf.Flow(risk, mf.GradientDescent(1.0)), start, steps=1).measure
    for name in "aw":
        velocity = start.particles[name] - moved.particles[name]
        np.testing.assert_allclose(velocity, expected[name], atol=1e-11)


@pytest.mark.parametrize("expectation", ["sampled", "exact"])
@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_zero_at_any_invertible_transform_of_the_teacher(teacher, expectation, seed):
    risk = mf.icl.FeatureRisk(teacher, expectation=expectation)
    mixing = np.random.default_rng(seed).normal(size=(K, K))
    copy = mf.Measure.of(teacher.neurons | {"a": teacher.neurons["a"] @ mixing})
    assert abs(risk.loss(copy, None, risk.sample(jax.random.key(seed)))) < 1e-11
    metrics = eqx.filter_jit(risk.evaluate)(copy, None)
    assert metrics["alignment"] == pytest.approx(1)
    assert metrics["linear_error"] < 1e-11
    assert metrics["max_error"] == pytest.approx(risk.projection_errors()["max_error"], rel=1e-4)


def test_the_attention_matrix_converges_linearly_to_the_inverse_covariance(teacher):
    risk = mf.icl.AttentionRisk(teacher, expectation="exact")
    start = mf.Measure.of(
        teacher.neurons | {"a": teacher.neurons["a"] + 0.2 * student(risk, 20).particles["a"]}
    )
    sigma, cross, _ = map(np.asarray, risk.moments(start, None))
    flow = mf.Flow(risk, mf.GradientDescent(0.5, layer_rates={"a": 0, "w": 0}))
    result = mf.run(flow, start, steps=600, record_every=10)
    scale = float(result.head["scale"])
    np.testing.assert_allclose(scale * result.head["matrix"], np.linalg.inv(sigma), rtol=1e-6)

    least = float(mf.icl.FeatureRisk(teacher).loss(start, None, None))
    assert result.loss == pytest.approx(least)
    rate = scale**2 * np.linalg.eigvalsh(cross.T @ cross)[0] * np.linalg.eigvalsh(sigma)[0]
    excess = result.history["loss"] - least
    assert np.all(excess <= excess[0] * (1 - 0.5 * rate) ** (2 * result.history["step"]) + 1e-13)


def test_true_prompts_average_to_equation_one(teacher):
    risk = mf.icl.PromptRisk(teacher, prompt_length=500)
    measure = student(risk)
    head = risk.init_head(measure, None)
    keys = jax.random.split(jax.random.key(0), 1500)
    losses = jax.lax.map(lambda key: risk.loss(measure, head, risk.sample(key)), keys)
    assert losses.mean() == pytest.approx(
        float(risk.population().loss(measure, head, None)), rel=0.08
    )


def test_solving_the_third_layer_gives_the_static_risk(teacher):
    risk = mf.icl.ThreeLayerRisk(teacher, expectation="exact")
    measure = student(risk)
    flow = mf.Flow(risk, mf.GradientDescent(1.0, layer_rates={"a": 0, "w": 0}))
    solved = mf.run(flow, measure, steps=1000, record_every=1000).loss
    assert solved == pytest.approx(float(mf.icl.FeatureRisk(teacher).loss(measure, None, None)))


def test_the_flow_conserves_the_second_moment_of_a(teacher):
    risk = mf.icl.FeatureRisk(teacher, expectation="exact")

    def drift(step_size):
        flow = mf.Flow(risk, mf.GradientDescent(step_size))
        return mf.run(flow, student(risk), steps=round(2 / step_size)).metrics["output_moment"] - 1

    assert drift(0.001) == pytest.approx(drift(0.01) / 10, rel=0.1)


def test_training_beats_affine_features_and_respects_the_unit_ball(teacher):
    risk = mf.icl.FeatureRisk(teacher, prompt_length=300)
    flow = mf.Flow(risk, mf.Adam(0.02, schedule=mf.Cosine(800)), constraint=mf.icl.unit_ball)
    result = mf.run(flow, risk.prior, particles=100, steps=800)
    assert result.loss < teacher.affine_loss(K) / 30
    assert np.linalg.norm(result.measure.particles["a"], axis=1).max() <= 1 + 1e-12


def test_a_misspecified_student_ends_on_the_floor(teacher):
    risk = mf.icl.FeatureRisk(teacher, num_features=2, expectation="exact")
    result = mf.run(
        mf.Flow(risk, mf.Adam(0.02, schedule=mf.Cosine(800))), risk.prior, particles=60, steps=800
    )
    assert teacher.floor(2) == pytest.approx(1 / 6)
    assert 1 / 6 <= result.loss < 1.01 / 6
    assert risk.saddle_free_loss() == pytest.approx(1 / 6 + 1 / 12)
