"""Models of format 1, as today's parts. They have no guards, so they predict as they always did."""

from typing import Any

import numpy as np

from measureflow.fewshot.model.calibration import Calibration
from measureflow.fewshot.model.domain import Domain
from measureflow.fewshot.model.ensemble import Ensemble
from measureflow.fewshot.model.exemplars import Exemplars
from measureflow.fewshot.model.member import Member
from measureflow.fewshot.model.prior import Affine, Kernel, TaskPrior, TwoLayers
from measureflow.fewshot.model.readouts import Attention
from measureflow.fewshot.model.target import TargetRange
from measureflow.fewshot.model.warp import Warp
from measureflow.tables.encoding import Basis, Cell

Arrays = dict[str, np.ndarray]

FACTS = {"target_format_": {"kind": "number"}, "time_name_": None, "selection": None}


def ensemble(header: dict[str, Any], cells: tuple[Cell, ...], arrays: Arrays) -> Ensemble:
    def section(title: str) -> Arrays:
        prefix = f"{title}."
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    basis, members = Basis(**section("basis")), []
    for i, entry in enumerate(header["members"]):
        p, exemplars = section(f"member{i}"), Exemplars(**section(f"exemplars{i}"))
        attention = (
            Attention(p["attention"], p["log_attention_error"]) if "attention" in p else None
        )
        prior = _prior(p, len(basis.ramp_source))
        members.append(
            Member(prior, Warp(*entry["warp"]), attention, exemplars, entry["closeness"])
        )
    domain, found = Domain.unrecorded(cells, basis), section("calibration")
    calibration = Calibration(found["sizes"], found["std_factor"], found["misfit_limit"])
    return Ensemble(
        domain, TargetRange(header["unit"]), tuple(members), arrays["weights"], calibration
    )


def _prior(p: Arrays, ramps: int) -> TaskPrior:
    network = relu = None
    if "a" in p:
        weights = np.hstack([p["w"], p.get("w_ramps", np.zeros((len(p["w"]), ramps)))])
        network = TwoLayers(Affine(weights.T, p["b"]), p["a"])
    if "deep_in" in p:
        relu = TwoLayers(Affine(p["deep_in"], p["deep_bias"]), p["deep_out"])
    return TaskPrior(
        network,
        Affine(p["linear"], p["bias"]),
        p["log_offset"],
        Kernel(*(p[name] for name in Kernel._fields)),
        p["log_noise"],
        p["log_freedom"],
        relu,
        p["log_slopes"],
    )
