"""The two limits that the theory takes: many neurons, and long prompts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from measureflow.attention import attend
from measureflow.core.measure import Measure
from measureflow.flow.driver import run
from measureflow.flow.flow import Flow
from measureflow.flow.lbfgs import LBFGS
from measureflow.flow.steppers import GradientDescent
from measureflow.icl.instances import FeatureRisk
from measureflow.icl.teacher import Teacher
from measureflow.landscape import wasserstein
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.sections import Section, Update, exponent, tested
from measureflow.parts.neurons import NeuronPrior, Neurons
from measureflow.report.style import COLOURS, GUIDE, only_x_ticks, panels


def width(plan: Plan, update: Update) -> Section:
    widths, widest = plan.widths[:-1], plan.widths[-1]
    figure, (left, middle, right) = panels(1, 3, size=(4.2, 3.6))
    errors, bound = _approximation_errors(widths, plan.draws)
    left.loglog(widths, errors, "o-", label="sampled from the teacher")
    left.loglog(widths, bound / np.array(widths), "--", color=GUIDE, label="Proposition B.4")
    left.set(xlabel="width", ylabel="mean loss", title="Approximation")

    risk = FeatureRisk(Teacher.random(3, 2, width=6, activation="erf"), expectation="exact")
    limit_losses, limit_clouds = _flow_from(plan, risk, widest, seed=plan.width_seeds)
    times, distances = np.linspace(0, 0.1 * plan.width_steps, len(limit_losses)), []
    for index, size in enumerate(widths):
        runs = [_flow_from(plan, risk, size, seed) for seed in range(plan.width_seeds)]
        for seed, (losses, _) in enumerate(runs):
            label = None if seed else f"width {size}"
            middle.semilogy(
                times, losses, color=COLOURS[index], linewidth=1, alpha=0.8, label=label
            )
        gaps = [
            [wasserstein(*pair, 1) for pair in zip(clouds, limit_clouds, strict=True)]
            for _, clouds in runs
        ]
        distances.append(np.mean(gaps, axis=0).max())
        update("Growing the width", index + 1, len(widths))
    middle.semilogy(times, limit_losses, "k--", label=f"width {widest:,}")
    middle.set(xlabel="time", ylabel="loss", title="Loss curves")
    right.loglog(widths, distances, "o-", label="largest over time")
    right.set(xlabel="width", ylabel=f"mean W1 to width {widest:,}", title="Particle clouds")
    for panel in (left, middle, right):
        panel.legend(frameon=False, fontsize=9)
    for panel in (left, right):
        only_x_ticks(panel, widths, map(str, widths))

    claims = [
        tested(
            "N neurons match a mean-field network to a loss of order 1/N (Proposition B.4).",
            f"The loss goes as N^{exponent(widths, errors):.2f}, and is at most "
            f"{max(errors * widths) / bound:.2g} of the bound.",
            exponent(widths, errors) < -0.85 and max(errors * widths) <= bound,
        ),
        tested(
            "The particles' flow tends to the mean-field flow as N grows (Proposition B.5).",
            f"W1 falls from {distances[0]:.2f} to {distances[-1]:.2f}, as "
            f"N^{exponent(widths, distances):.2f}; sampling in 5 dimensions gives about N^-0.2.",
            bool(np.all(np.diff(distances) < 0)) and exponent(widths, distances) < -0.1,
        ),
    ]
    return Section(
        "width",
        "The mean-field limit",
        figure,
        "Networks of growing width, against a wide one.",
        claims,
        f"Exact expectations, 3 inputs and 2 features. Left: {plan.draws} draws from a ReLU "
        "teacher of 64 neurons; the bound uses its path norm for its Barron norm. Middle and "
        f"right: erf, {plan.width_seeds} seeds, W1 at times 0, 5 and 10. Each a starts along the "
        "first entries of its w: with independent layers the limit's features are zero, and its "
        "flow is not defined.",
    )


def prompt_length(plan: Plan, update: Update) -> Section:
    update("Growing the prompt", 0, 1)
    risk = FeatureRisk(Teacher.random(20, 5, activation="erf"), expectation="exact")
    trained = run(
        Flow(risk, LBFGS()), risk.prior, particles=plan.trained_width, steps=plan.training_steps
    )
    errors, variance = jax.device_get(
        _prompt_errors(risk, trained.measure, plan.lengths, plan.draws)
    )
    predicted = trained.loss + variance / np.array(plan.lengths)
    figure, (panel,) = panels(size=(6, 3.8))
    means, spreads = errors.mean(0), 2 * errors.std(0) / np.sqrt(plan.draws)
    panel.errorbar(plan.lengths, means, spreads, fmt="o", label="trained features")
    panel.loglog(
        plan.lengths, predicted, "--", color=GUIDE, label="long-prompt loss + variance / n"
    )
    panel.set(xlabel="prompt length n", ylabel="in-context error")
    panel.legend(frameon=False)
    power = exponent(plan.lengths, means - trained.loss)
    claim = tested(
        "The risk in equation 1 is the limit of the in-context error on long prompts (section 2).",
        f"The excess over it goes as n^{power:.2f}. At the paper's n = 1,000 the error is "
        f"{means[plan.lengths.index(1000)]:.1e}, and the risk {trained.loss:.0e}.",
        abs(power + 1) < 0.15,
    )
    update("Growing the prompt", 1, 1)
    return Section(
        "prompt-length",
        "Finite prompts",
        figure,
        "Half the squared error on new tasks, with two standard errors.",
        [claim],
        f"{plan.trained_width} erf neurons trained by L-BFGS, 20 inputs, 5 features, {plan.draws} "
        "prompts. The variance is that of the teacher's features' empirical covariance; nothing is "
        "fitted.",
    )


def aligned_prior(key: PRNGKeyArray, count: int) -> Neurons:
    """Neurons for 3 inputs and 2 features, whose features do not vanish as the width grows."""
    w = NeuronPrior(3, 2)(key, count)["w"]
    return {"a": w[:, :2] / jnp.linalg.norm(w[:, :2], axis=1, keepdims=True), "w": w}


def _approximation_errors(widths: tuple[int, ...], draws: int) -> tuple[np.ndarray, float]:
    neurons = jax.device_get(aligned_prior(jax.random.key(0), 64))
    teacher = Teacher.from_arrays(neurons["a"], neurons["w"], activation="relu")
    risk, random = FeatureRisk(teacher, expectation="exact"), np.random.default_rng(0)
    # N draws from the teacher's neurons are those neurons with multinomial weights.
    loss = jax.jit(lambda weights: risk.loss(Measure(neurons, weights), None, None))
    errors = [
        np.mean([loss(counts / size) for counts in random.multinomial(size, [1 / 64] * 64, draws)])
        for size in widths
    ]
    path_norm = np.mean(np.linalg.norm(neurons["a"], axis=1) * np.linalg.norm(neurons["w"], axis=1))
    return np.array(errors), float(teacher.input_dim * path_norm**2)


def _flow_from(
    plan: Plan, risk: FeatureRisk, size: int, seed: int
) -> tuple[np.ndarray, list[Measure]]:
    clouds: list[Measure] = []
    result = run(
        Flow(risk, GradientDescent(0.1)),
        aligned_prior,
        particles=size,
        steps=plan.width_steps,
        seed=seed,
        record_every=5,
        callback=lambda state, row: clouds.append(state.measure) if row else None,
    )
    return result.history["loss"], clouds[:: len(clouds) // 2]


@eqx.filter_jit
def _prompt_errors(
    risk: FeatureRisk, measure: Measure, lengths: tuple[int, ...], count: int
) -> tuple[jax.Array, jax.Array]:
    """Each prompt's error at each length, summed over a basis of tasks; and the 1/n coefficient."""
    matrix, queries = risk.attention_matrix(risk.moments(measure, None), None), 200

    def one_prompt(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
        x = risk.teacher.inputs.sample(key, lengths[-1] + queries, float)
        h, g = risk.network(measure, x), risk.teacher(x)
        misses = [attend(h[:n], g[:n], h[-queries:], matrix) - g[-queries:] for n in lengths]
        errors = jnp.stack([jnp.sum(miss**2) / (2 * queries) for miss in misses])
        return errors, jnp.mean(jnp.sum(g**2, axis=1) ** 2)

    errors, fourth = jax.lax.map(one_prompt, jax.random.split(jax.random.key(0), count))
    k = risk.teacher.num_features  # whitened, so each feature has variance 1 / k
    return errors, (k * fourth.mean() - 1) / 2
