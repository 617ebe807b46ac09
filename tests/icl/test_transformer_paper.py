"""``reproduce transformers``, at a tiny size."""

import numpy as np
import pytest

import measureflow as mf
from measureflow.papers.transformers import features, low_rank, pools
from measureflow.papers.transformers.experiments import sections
from measureflow.papers.transformers.plan import Plan
from measureflow.papers.transformers.theory import gradient_steps_risk, one_layer_optimum


def test_the_best_gradient_steps_have_their_known_risks():
    risks = gradient_steps_risk(np.ones(5), 20, 0.5, 4, prompts=20_000)
    assert risks == pytest.approx([0.5952, 0.212, 0.104, 0.068], rel=0.03)
    assert one_layer_optimum(np.array([4, 2, 1, 0.5, 0.25]), 20, 0.5)[1] == pytest.approx(
        0.8087, 1e-4
    )


def test_verdicts_follow_the_measurements(monkeypatch):
    def undecided(*_, **__):
        raise mf.ComputationError("The eigensolver did not converge.")

    monkeypatch.setattr(features, "diagnose", undecided)
    monkeypatch.setattr(pools, "READOUTS", {"One linear layer": mf.icl.LinearAttention()})
    plan = Plan(
        steps=1,
        reference_prompts=100,
        depths=(1,),
        pools=(1, 2),
        lengths=(20,),
        noises=(0.3,),
        readouts=("1 linear layer",),
    )
    found = {section.name: section for section in sections(lambda *_: None, plan=plan)}
    assert list(found) == ["optimum", "depth", "softmax", "pools", "features"]
    for section in found.values():
        assert section.figure.axes[0].lines
        assert all("nan" not in claim.measured for claim in section.claims)
    # One step trains nothing.
    for name in ("optimum", "softmax", "pools", "features"):
        assert found[name].claims[0].verdict == "not shown"
    assert found["features"].claims[-1].verdict == "partly shown"


def test_an_untrained_mlp_does_not_beat_kernel_ridge():
    plan = Plan(
        index_dims=(3, 4),
        index_ranks=(2, 3),
        index_lengths=(16, 64),
        index_steps=1,
        curve_prompts=4,
    )
    (section,) = low_rank.sections(lambda *_: None, plan)
    assert [claim.verdict for claim in section.claims] == ["not shown"] * 2
