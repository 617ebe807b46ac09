"""A Transformer's loss against the prompt's length, beside the lasso's and least squares'."""

from sklearn.linear_model import LassoLars, LinearRegression

from measureflow.gallery.answers import KNOWN, Answer
from measureflow.papers.sections import tested
from measureflow.report.style import panels
from measureflow.runs.loaded import Sweep

_RIVALS = {
    "lasso": LassoLars(0.001, fit_intercept=False),
    "least squares": LinearRegression(fit_intercept=False),
}


def answer(sweep: Sweep) -> Answer:
    (run,) = sweep.runs.values()
    problem = run.config["problem"]
    lengths = range(1, problem["prompt_length"] + 1)
    curve = run.curve(lengths, _RIVALS, count=problem["evaluation_size"] // 32)
    losses = curve.pivot_table("loss", "length", "method")
    figure, (panel,) = panels(size=(4.8, 3.2))
    panel.plot(losses["model"], "o-", label="Transformer")
    panel.plot(losses["least squares"], label="least squares")
    panel.plot(losses["lasso"], **KNOWN, label="lasso")
    panel.set(xlabel="rows in the context", ylabel="loss", ylim=(0, None), xticks=lengths)
    panel.legend(frameon=False)
    model, lasso, plain = losses[["model", *_RIVALS]].mean()
    lower = losses["model"] < losses["least squares"]
    claims = [
        tested(
            "The Transformer uses the tasks' sparsity.",
            f"Its mean loss is {model:.3g}, and it is the lower at {lower.sum()} of {len(lower)} "
            f"lengths. Known: below least squares' {plain:.3g}, at every length.",
            lower.all(),
        ),
        tested(
            "It does about as well as the lasso.",
            f"Measured {model / lasso:.2f} times the lasso's {lasso:.3g}. Known: at most 1.25.",
            model <= 1.25 * lasso,
        ),
    ]
    return Answer(figure, "All three answer the same held-out prompts.", claims)
