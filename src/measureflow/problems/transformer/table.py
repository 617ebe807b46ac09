"""The ``[problem]`` table for ``kind = "transformer"``."""

import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from measureflow.config.fields import Count, NonNegative, Seed
from measureflow.config.parts import PartSpec, PartTable, part
from measureflow.errors import MeasureflowWarning
from measureflow.problems.icfl.table import NetworksTable
from measureflow.problems.keys import LossKeys

_NETWORK_KEYS = ("num_features", "width", "activation", "weight_scale")
_NETWORK_PARTS = ("teacher", "init", "bias", "unit_ball")

_Depth = Annotated[int, Field(ge=1, le=64)]  # layers and heads are compiled one by one


class AttentionTable(PartTable):
    role = "readout"
    kind: str = "linear"
    layers: _Depth = 1
    heads: _Depth = 1
    width: Count | None = None
    solved: bool = False
    causal: bool = False
    penalty: NonNegative | None = None


class TransformerTable(LossKeys, NetworksTable):
    kind: Literal["transformer"] = "transformer"
    features: Annotated[PartSpec, part("features")] = "network"
    prompt_length: Count = 20
    prompts: Annotated[int, Field(ge=2, lt=2**31)] = 64  # each one's queries come from the others
    noise: NonNegative = 0.0
    family: Annotated[PartSpec, part("family")] = "linear"
    tasks_on: Literal["teacher", "inputs"] | None = None
    tasks: Count | None = None
    task_seed: Seed = 0
    evaluation_size: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    attention: AttentionTable = Field(default_factory=AttentionTable)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = set(self.model_fields_set)
        if self.features != "identity":
            if self.tasks_on == "inputs":
                if "teacher" in given:
                    raise ValueError('tasks_on = "inputs" has no teacher. Remove one of the two')
                self.teacher = None  # type: ignore[assignment]
            self._read_networks()
            return self
        if self.tasks_on == "teacher":
            raise ValueError('features = "identity" has no teacher. Remove tasks_on')
        if parts := [key for key in _NETWORK_PARTS if key in given and getattr(self, key)]:
            raise ValueError(
                f'features = "identity" has no network and no teacher. Remove {", ".join(parts)}'
            )
        if ignored := [key for key in _NETWORK_KEYS if key in given]:
            message = f'features = "identity" has no network, and ignores {", ".join(ignored)}.'
            warnings.warn(message, MeasureflowWarning, stacklevel=1)
        self._read_inputs(given)
        for key in _NETWORK_KEYS + _NETWORK_PARTS:
            setattr(self, key, None)  # so that the run's own config leaves them out
        return self

    def default_optimizer(self) -> dict[str, Any]:
        if self.attention.kind == "full":  # under Adam it stays far longer near least squares
            return {"kind": "muon", "step_size": 0.02, "schedule": "cosine"}
        return {"kind": "adam", "step_size": 0.01, "schedule": "cosine"}

    def kernels(self, bits: int) -> list[tuple[str, int]]:
        return super().kernels(bits) if self.features != "identity" else [("normal", bits)]

    def memory_estimate(self, itemsize: int) -> float:
        student, teacher = self.features != "identity", self.teacher
        both = self.num_features if student else self.input_dim
        both += (teacher.num_features or 0) if teacher else 0
        neurons = (10 * self.width if student else 0) + (6 * teacher.width if teacher else 0)
        rows = 4 * self.prompts * self.prompt_length
        return itemsize * ((self.input_dim + both) * (neurons + rows) + 20 * both**2)
