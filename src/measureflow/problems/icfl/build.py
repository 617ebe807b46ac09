"""Kim & Suzuki's models, from a config."""

import functools
from typing import Any

from measureflow import icl
from measureflow.arrays import read_arrays
from measureflow.config.parts import build_part
from measureflow.config.schema import Config
from measureflow.config.user_code import import_function
from measureflow.core.measure import Measure
from measureflow.errors import InputError
from measureflow.parts.inputs import Inputs
from measureflow.problems.icfl.table import InContextTable, NetworksTable, TeacherStudentTable
from measureflow.problems.keys import activation_of
from measureflow.problems.problem import Problem
from measureflow.store.unrecorded import IN_CONTEXT_LABELS


def build(config: Config) -> Problem:
    table = config.problem
    assert isinstance(table, TeacherStudentTable)
    risk = _risk_class(table)(
        teacher_of(table),
        num_features=table.num_features,
        activation=activation_of(table.activation),
        bias=table.bias,
        weight_scale=table.weight_scale,
        expectation=table.expectation,
        prompt_length=table.prompt_length,
        evaluation_size=table.evaluation_size,
        backend=config.backend,
    )
    start = risk.white_prior if table.whiten_start else None
    return Problem(
        risk,
        table.width,
        prior=risk.prior,
        start=read_neurons(table.init, config.dtype) if table.init else start,
        constraint=icl.unit_ball if table.unit_ball else None,
        layer=(risk.network, table.width if table.expectation == "exact" else table.prompt_length),
        batch_size=None if table.expectation == "exact" else table.prompt_length,
        teacher=risk.teacher.neurons,
        labels=IN_CONTEXT_LABELS | {"prompt_loss": "risk on prompts of the training length"},
        facts=functools.cache(lambda: _facts(risk, table.width)),
    )


def _risk_class(table: TeacherStudentTable) -> type[icl.FeatureRisk]:
    if not isinstance(table, InContextTable):
        return icl.ThreeLayerRisk
    if table.model == "static":
        return icl.FeatureRisk
    return icl.PromptRisk if table.true_prompts else icl.AttentionRisk


def teacher_of(table: NetworksTable) -> icl.Teacher:
    given, inputs, activation = table.teacher, inputs_of(table), activation_of(table.activation)
    if given.file:
        return icl.Teacher.from_file(given.file, activation=activation, inputs=inputs)
    if given.function:
        function = import_function("problem.teacher.function", given.function)
        return icl.Teacher.from_function(function, table.input_dim, inputs=inputs)
    return icl.Teacher.random(
        table.input_dim,
        given.num_features or table.num_features,
        width=given.width,
        activation=activation,
        bias=given.bias,
        weight_scale=given.weight_scale,
        inputs=inputs,
        seed=given.seed,
        whiten=given.whiten is not False,
    )


def inputs_of(table: NetworksTable) -> Inputs:
    given = table.inputs
    if given.file:
        return icl.Rows(read_arrays(given.file)["x"])
    if given.function:
        inputs = icl.Sampler(import_function("problem.inputs.function", given.function))
    else:
        law = given.law or given
        inputs = build_part("inputs", law, dim=table.input_dim, variances=given.variances)
    if inputs.dim != table.input_dim:
        raise InputError(
            f"problem.inputs draws vectors of length {inputs.dim}, "
            f"but problem.input_dim is {table.input_dim}. Change one to match."
        )
    return inputs


def read_neurons(path: str, dtype: str) -> Measure:
    arrays = read_arrays(path)
    return Measure.of({name: arrays[name].astype(dtype) for name in "awb" if name in arrays})


def _facts(risk: icl.FeatureRisk, width: int) -> dict[str, Any]:
    k = risk.prior.num_features
    references = {"best affine features": risk.teacher.affine_loss(k)}
    if k < risk.teacher.num_features:
        references["floor"] = risk.teacher.floor(k)
    return {
        "loss_is_exact": risk.reports_exact_loss(width, risk.prior.bias),
        "reference_losses": references,
    }
