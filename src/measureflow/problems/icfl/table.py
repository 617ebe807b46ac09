"""The ``[problem]`` table for ``kind = "icfl"`` and ``kind = "three-layer"``."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from measureflow.activations import closed_form_obstacle
from measureflow.arrays import read_arrays
from measureflow.config.fields import (
    Count,
    FunctionName,
    InputFile,
    Positive,
    ProblemTable,
    Seed,
    Table,
)
from measureflow.config.parts import PARTS, PartTable
from measureflow.problems.keys import ActivationName
from measureflow.shapes import NetworkSizes, network_sizes


class TeacherTable(Table):
    width: Count = 20
    num_features: Count | None = None
    bias: bool = False
    weight_scale: Positive = 2.0
    seed: Seed = 0
    whiten: bool | None = None  # a random teacher is, unless this is false
    file: InputFile | None = None
    function: FunctionName | None = None


class InputsTable(PartTable):
    role = "inputs"
    kind: str | None = None  # type: ignore[assignment]
    law: Literal["gaussian", "uniform", "cube"] | None = None
    file: InputFile | None = None
    function: FunctionName | None = None
    variances: Annotated[list[Positive], Field(min_length=1)] | None = None


class NetworksTable(ProblemTable):
    """A student network, its teacher and their inputs."""

    input_dim: Count = 20
    num_features: Count = 5
    width: Count = 500
    activation: ActivationName = "sigmoid"
    bias: bool = False
    weight_scale: Positive = 2.0
    unit_ball: bool = False
    init: InputFile | None = None
    teacher: TeacherTable = Field(default_factory=TeacherTable)
    inputs: InputsTable = Field(default_factory=InputsTable)

    def kernels(self, bits: int) -> list[tuple[str, int]]:
        exact = [("mixture", 64)] if self.activation in ("sigmoid", "tanh") else []
        return [*exact, (self.activation, bits), ("normal", 32)]

    def _read_networks(self) -> None:
        given = set(self.model_fields_set)
        self._read_inputs(given)
        if self.teacher:
            self._read_teacher(given)
        if self.init:
            width, k, dim, bias = _neuron_sizes("problem.init", self.init)
            self._adopt(
                "problem.init", given, width=width, num_features=k, input_dim=dim, bias=bias
            )
        _at_least("width", self.width, self.num_features, "a neuron for each feature")
        if not self.teacher:
            return
        self.teacher.num_features = self.teacher.num_features or self.num_features
        if not (self.teacher.file or self.teacher.function):
            _at_least(
                "teacher.width", self.teacher.width, self.teacher.num_features, "to whiten it"
            )

    def _read_inputs(self, given: set[str]) -> None:
        inputs = self.inputs
        if sum(map(bool, (inputs.kind, inputs.law, inputs.file, inputs.function))) > 1:
            raise ValueError("give only one of inputs.kind, law, file and function")
        if inputs.arguments and not inputs.kind:
            raise ValueError('inputs.arguments go with inputs.kind = "module:name"')
        if inputs.kind in PARTS["inputs"].builtins:
            inputs.law, inputs.kind = inputs.kind, None  # type: ignore[assignment]
        if inputs.file:
            shape = read_arrays(inputs.file, required=("x",))["x"].shape
            if len(shape) != 2 or 0 in shape:
                raise ValueError(f"x in inputs.file must be samples x input_dim; got {shape}")
            self._adopt("problem.inputs.file", given, input_dim=shape[1])
        elif not (inputs.function or inputs.kind):
            inputs.law = inputs.law or "gaussian"
        if inputs.variances:
            if inputs.law != "gaussian" and not inputs.kind:
                raise ValueError("inputs.variances is for Gaussian inputs only")
            self._adopt("problem.inputs.variances", given, input_dim=len(inputs.variances))

    def _read_teacher(self, given: set[str]) -> None:
        teacher = self.teacher
        if teacher.file and teacher.function:
            raise ValueError("give only one of teacher.file and teacher.function")
        if teacher.whiten and (teacher.file or teacher.function):
            raise ValueError("a teacher of your own is used as given. Remove teacher.whiten")
        if teacher.file:
            sizes = _neuron_sizes("problem.teacher.file", teacher.file)
            teacher.width, teacher.num_features, dim, teacher.bias = sizes
            self._adopt("problem.teacher.file", given, input_dim=dim)
            if "num_features" not in given:
                self.num_features = sizes[1]

    def _adopt(self, source: str, given: set[str], **sizes: int) -> None:
        """Take sizes from a file, unless the config or another file says otherwise."""
        for key, size in sizes.items():
            if key in given and getattr(self, key) != size:
                raise ValueError(
                    f"the arrays' shapes in {source} give {key} = {str(size).lower()}, but "
                    f"problem.{key} is {str(getattr(self, key)).lower()}. Change one to match"
                )
            setattr(self, key, size)
            given.add(key)


class TeacherStudentTable(NetworksTable):
    expectation: Literal["sampled", "exact"] = "sampled"
    prompt_length: Count = 1000
    evaluation_size: Count = 8192
    whiten_start: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self._read_networks()
        if self.whiten_start and self.init:
            raise ValueError("the neurons of init are used as given. Remove whiten_start")
        if self.whiten_start and self.unit_ball:
            raise ValueError("unit_ball would undo whiten_start. Remove one of the two")
        least = self.num_features + 1
        _at_least("evaluation_size", self.evaluation_size, least, "more inputs than features")
        obstacle = closed_form_obstacle(
            self.activation,
            gaussian=self.inputs.law == "gaussian" and not self.inputs.variances,
            bias=self.bias or self.teacher.bias,
            function=bool(self.teacher.function),
        )
        if self.expectation == "exact" and obstacle:
            raise ValueError(f'expectation = "exact" has no closed form: {obstacle}. Use "sampled"')
        return self

    def default_optimizer(self) -> dict[str, Any]:
        return {"kind": "adam", "step_size": 0.003, "schedule": "cosine"}

    def memory_estimate(self, itemsize: int) -> float:
        per_row = self.input_dim + self.num_features + (self.teacher.num_features or 0)
        neurons = 10 * self.width + 6 * self.teacher.width
        samples = 4 * max(self.prompt_length, self.evaluation_size, 2**16)
        return itemsize * (per_row * (neurons + samples) + 20 * self.num_features**2)


class InContextTable(TeacherStudentTable):
    kind: Literal["icfl"] = "icfl"
    model: Literal["static", "attention"] = "static"
    true_prompts: bool = False

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.true_prompts and (self.model, self.expectation) != ("attention", "sampled"):
            raise ValueError('true_prompts needs model = "attention" and expectation = "sampled"')
        if (self.model, self.expectation) == ("static", "sampled"):
            _at_least("prompt_length", self.prompt_length, self.num_features + 1, "to solve for W")
        return self

    def default_optimizer(self) -> dict[str, Any]:
        return {} if self.model == "static" else super().default_optimizer()


class ThreeLayerTable(TeacherStudentTable):
    kind: Literal["three-layer"] = "three-layer"


def _at_least(key: str, value: int, least: int, why: str) -> None:
    if value < least:
        raise ValueError(f"problem.{key} is {value}. Raise it to at least {least} ({why})")


def _neuron_sizes(key: str, path: str) -> NetworkSizes:
    arrays = read_arrays(path, required=("a", "w"), optional=("b",))
    sizes = network_sizes(key, arrays, others=True)
    if 0 in sizes[:3]:
        raise ValueError(f"{key} holds an empty array")
    return sizes
