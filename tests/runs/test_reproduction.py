"""``reproduce icfl --full``, at sizes too small for the claims that need training."""

import functools
import html
import json
from pathlib import Path

from measureflow.papers.icfl import figure1, theorems
from measureflow.papers.icfl.plan import Plan

SMALL = Plan(
    figure1={"steps": 4, "problem.width": 24, "problem.teacher.width": 8, "record_every": 3},
    figure1_seeds=2,
    trigger_seeds=1,
    ratio_steps=20,
    adaptive_width=24,
    adaptive_steps=20,
    escape_features=(2, 3),
    escape_dims=(4, 6),
    rate_features=(2,),
    rate_steps=300,
    feature_steps=2,
    task_counts=(2, 4),
    task_draws=1,
    task_steps=2,
    escape_seeds=1,
    escape_steps=20,
    visit_every=250,
    widths=(16, 24, 24),
    width_seeds=1,
    width_steps=10,
    draws=20,
    lengths=(30, 1000),
    trained_width=24,
    training_steps=20,
    speeds=(0.1, 1),
    head_width=16,
    timescale_steps=200,
    three_layer_steps=40,
)
FIGURES = (
    *("figure1", "escape", "density-ratio", "adaptive", "escape-time", "homotopy", "lowest-band"),
    *("attention-alone", "barron-norm", "task-gap", "width", "prompt-length", "timescale"),
    "three-layer",
)


def test_verdicts_follow_what_was_measured(cli, tmp_path, monkeypatch):
    for module in (figure1, theorems):
        monkeypatch.setattr(module, "sections", functools.partial(module.sections, plan=SMALL))
    outcome = cli("reproduce", "icfl", "--full", "--out", tmp_path)
    assert outcome.status == 0
    *pictures, report = map(Path, outcome.out.splitlines()[-len(FIGURES) - 1 :])
    assert tuple(picture.stem for picture in pictures) == FIGURES
    assert all(picture.read_bytes().startswith(b"\x89PNG") for picture in pictures)

    claims = json.loads((tmp_path / "claims.json").read_text())["claims"]
    assert claims[0]["claim"] in html.unescape(report.read_text())
    assert [claim["verdict"] for claim in claims[:4]] == ["not shown"] * 4
    assert all(
        "regime" in claim["measured"] and "of 2 seeds" in claim["measured"] for claim in claims[:8]
    )

    def verdict(words):
        (claim,) = (claim for claim in claims if words in claim["claim"])
        return claim["verdict"]

    for theorem in ("strict saddle", "(Theorem 5.5)", "3.3(i))", "3.3(ii)", "C.7", "long prompts"):
        assert verdict(theorem) == "shown"
    assert verdict("Attention alone") == "shown"
    for too_short in (
        *("Birth-death takes", "much faster than the MLP", "three-layer", "lifts the ratio"),
        *("less harm", "polynomial in the inputs", "Lemma B.2"),
    ):
        assert verdict(too_short) == "not shown"
