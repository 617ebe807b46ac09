"""``kind = "transformer"`` in the rest of the product."""

import json

import numpy as np
import pytest

import measureflow as mf
from measureflow.runs.assembly import run_in_memory
from measureflow.runs.settings import Source

MINE = """
import jax.numpy as jnp
import measureflow as mf

class Step(mf.icl.Readout):
    linear_in_labels = True
    start: float

    def init(self, key, num_features, length):
        return jnp.asarray(self.start)

    def __call__(self, head, context, labels, queries):
        return head * queries @ (context.T @ labels) / len(labels)
"""
CONFIG = """
steps = 100
[problem]
kind = "transformer"
features = "identity"
input_dim = 2
prompt_length = 2
evaluation_size = 32768
[problem.attention]
kind = "mine:Step"
arguments = { start = 0.1 }
[optimizer]
step_size = 0.05
decay_steps = 200
"""


def config_of(preset, **overrides):
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return Source.read(preset).overridden(dotted).config()


def test_a_readout_of_ones_own_runs_resumes_and_is_diagnosed(tmp_path, cli):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "mine.toml").write_text(CONFIG)
    out = tmp_path / "run"
    assert cli("run", tmp_path / "mine.toml", "--out", out).status == 0
    (tmp_path / "mine.py").unlink()
    assert cli("resume", out, "--steps", 200).status == 0

    # One gradient step on n rows of k inputs has risk k (k + 1) / (n + k + 1) / 2 at best.
    run = mf.load(out)
    assert run.summary["loss"] == pytest.approx(0.6, rel=0.03)
    prompt = np.eye(2), np.array([1.0, 3.0]), np.ones((1, 2))
    assert run.predict(prompt) == pytest.approx(0.4 * 2, rel=0.05)
    by_length = json.loads((out / "charts.json").read_text())["charts"][0]
    lengths = np.array(by_length["x"])
    assert list(lengths) == [1, 2, 4, 8]
    np.testing.assert_allclose(by_length["lines"]["model"], 0.36 + 0.48 / lengths, rtol=0.08)
    (row,) = run.curve([3], count=4000).itertuples()
    assert abs(row.loss - 0.52) < 4 * row.loss_error < 0.08
    assert json.loads(cli("diagnose", out, "--json").out)["verdict"] == "minimum"


def test_features_are_learned_from_short_noisy_prompts_through_events():
    plateau = {"tolerance": 0.99, "window": 50, "wait": 1000}
    config = config_of(
        "transformer",
        steps=400,
        record_every=400,
        problem={"kind": "transformer", "input_dim": 3, "num_features": 2, "width": 32},
        problem__noise=0.2,
        problem__prompts=16,
        problem__evaluation_size=2**13,
        problem__teacher={"width": 3},
        problem__attention={"kind": "ridge"},
        optimizer={"step_size": 0.03},
        birth_death=plateau,
        perturbation=plateau,
    )
    metrics = run_in_memory(config).metrics
    assert metrics["birth_death"] == metrics["perturbation"] == 1
    assert metrics["bayes_loss"] < metrics["loss"] < 1.15 * metrics["bayes_loss"]
    assert metrics["loss"] < metrics["affine_loss"]
    assert metrics["alignment"] > 0.99


def test_a_stack_that_diverges_keeps_its_last_sound_state():
    changes = {"optimizer__step_size": 30.0, "problem__evaluation_size": 2**17}
    result = run_in_memory(config_of("transformer-regression", **changes))
    assert result.status == "diverged"
    assert "Lower the step size" in result.message
    assert result.loss < result.metrics["zero_loss"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"birth_death": {}}, r"no particles for \[birth_death\]"),
        ({"problem__teacher__width": 8}, "no teacher. Remove teacher"),
        ({"problem__attention__kind": "ridge"}, "takes no layers"),
        ({"problem__attention__kind": "lineal"}, "use linear, softmax"),
        ({"problem__attention__kind": "math:sqrt"}, "problem.attention"),
        ({"problem__attention__solved": True}, "one layer"),
        ({"problem__inputs__variances": [1, 2]}, "input_dim = 2"),
        ({"problem__family": "sparse"}, "use linear, sparse-linear"),
        ({"problem__family": {"kind": "tree", "width": 3}}, "width"),
        ({"problem__attention__causal": True}, 'causal needs kind = "full"'),
        ({"problem__tasks_on": "teacher"}, "no teacher"),
        ({"problem__prompt_length": 10**10}, "GB of memory"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(overrides, words):
    with pytest.raises(mf.InputError, match=words):
        run_in_memory(config_of("transformer-regression", **overrides))


PARTS = """
import jax
import measureflow as mf

class Narrow(mf.parts.Gaussian):
    def sample(self, key, count, dtype):
        return 0.2 * super().sample(key, count, dtype)

class Gated(mf.parts.Features):
    def prior(self, input_dim, outputs):
        return lambda key, count: jax.numpy.ones((count, input_dim))

    def __call__(self, measure, x):
        return x * (measure.weights @ measure.particles)
"""


def test_inputs_and_features_of_ones_own_come_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PARTS)
    problem = {"kind": "transformer", "input_dim": 2, "num_features": 2, "width": 2}
    problem |= {"features": "mine:Gated", "inputs": {"kind": "mine:Narrow"}, "tasks_on": "inputs"}
    problem |= {"prompt_length": 2, "attention": {"solved": True}, "evaluation_size": 2**15}
    result = run_in_memory(Source.of({"steps": 0, "problem": problem}, None).config())
    assert result.loss == pytest.approx(0.6 * 0.2**2, rel=0.03)


@pytest.mark.parametrize(("given", "kind"), [({}, "muon"), ({"kind": "adam"}, "adam")])
def test_a_full_transformer_keeps_its_schedule_under_either_stepper(given, kind):
    overrides = {"problem.attention.kind": "full"} | {f"optimizer.{k}": given[k] for k in given}
    optimizer = Source.read("transformer-regression").overridden(overrides).config().optimizer
    assert (optimizer.kind, optimizer.schedule) == (kind, "cosine")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"problem.unit_ball": True}, "unit_ball would undo whiten_start"),
        (
            {"problem.teacher.function": "numpy:sin", "problem.teacher.whiten": True},
            "used as given",
        ),
        (
            {"events": [{"kind": "perturbation", "when": {"kind": "density_ratio", "level": 1}}]},
            "takes no level. It takes threshold, window, rest",
        ),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(overrides, words):
    with pytest.raises(mf.InputError, match=words):
        Source.read("icfl-slow").overridden(overrides).config()
