"""One spelling for every part in a config: a built-in name or ``module:name``, and its arguments.

The table holds paths, not classes, so that a config is checked without loading JAX.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import (
    ValidationInfo,
    WrapValidator,
    create_model,
    field_validator,
    model_validator,
)

from measureflow.config.failures import explained
from measureflow.config.fields import Table, as_whole, find_function
from measureflow.config.user_code import import_name
from measureflow.errors import InputError


class Builtin:
    """A class in this package, and the keys that a config may give it, some with defaults."""

    def __init__(self, path: str, *keys: str, **defaults: Any) -> None:
        self.path, self.keys, self.defaults = f"measureflow.{path}", (*defaults, *keys), defaults


class Role(NamedTuple):
    """A kind of part. A user names a subclass of ``base``, an instance, or what makes one.

    In a role with ``inputs``, a plain function of those and of its arguments is itself the part,
    inside ``wrapper`` if there is one.
    """

    key: str  # where a config names it
    base: str
    builtins: Mapping[str, Builtin]
    inputs: tuple[str, ...] = ()
    wrapper: str | None = None


_FIRST_ORDER = ("schedule", "layer_rates", "weight_decay", "ascend")
_DESCENT = (*_FIRST_ORDER, "reaction_rate")

PARTS = {
    "stepper": Role(
        "optimizer",
        "measureflow:Stepper",
        {
            "sgd": Builtin("flow.steppers:GradientDescent", *_DESCENT, step_size=0.1),
            "adam": Builtin("flow.steppers:Adam", *_DESCENT, step_size=0.01, betas=[0.9, 0.999]),
            "muon": Builtin("flow.muon:Muon", *_DESCENT, step_size=0.01, betas=[0.97, 0.999]),
            "langevin": Builtin(
                "flow.langevin:Langevin", *_DESCENT, step_size=0.1, temperature=1e-4
            ),
            "svgd": Builtin(
                "landscape.svgd:SVGD", *_FIRST_ORDER, "bandwidth", step_size=0.1, temperature=1.0
            ),
            "lbfgs": Builtin("flow.lbfgs:LBFGS", "history", "weight_decay"),
        },
    ),
    "event": Role(
        "events",
        "measureflow:Event",
        {
            "birth_death": Builtin("flow.events:BirthDeath", "when", fraction=0.05),
            "perturbation": Builtin(
                "flow.events:Perturbation", "size", "length_scale", "modes", "when"
            ),
            "eigen_step": Builtin("landscape:EigenStep", "when"),
        },
    ),
    "trigger": Role(
        "events.when",
        "measureflow:Trigger",
        {
            "every": Builtin("flow.triggers:Every", "window"),
            "plateau": Builtin("flow.triggers:Plateau", "tolerance", "window", "wait", "rest"),
            "adaptive_plateau": Builtin(
                "flow.triggers:AdaptivePlateau", "reference_loss", "tolerance", "window", "wait"
            ),
            "density_ratio": Builtin(
                "flow.triggers:DensityRatio", "window", "rest", threshold=0.05
            ),
        },
    ),
    "metric": Role("metrics", "collections.abc:Callable", {}, inputs=("measure", "head")),
    "loss": Role(
        "problem.loss",
        "measureflow.parts.losses:Loss",
        {
            "squared": Builtin("parts.losses:SquaredLoss"),
            "absolute": Builtin("parts.losses:AbsoluteLoss"),
            "huber": Builtin("parts.losses:HuberLoss", "delta"),
            "logistic": Builtin("parts.losses:LogisticLoss"),
        },
    ),
    "inputs": Role(
        "problem.inputs",
        "measureflow.parts.inputs:Inputs",
        {
            "gaussian": Builtin("parts.inputs:Gaussian", "variances"),
            "uniform": Builtin("parts.inputs:Uniform"),
            "cube": Builtin("parts.inputs:Cube"),
        },
    ),
    "prior": Role("problem.prior", "collections.abc:Callable", {}, inputs=("key", "count")),
    "link": Role("problem.target", "collections.abc:Callable", {}, inputs=("z",)),
    "features": Role(
        "problem.features",
        "measureflow.networks.features:Features",
        {
            "network": Builtin("networks.network:Network"),
            "identity": Builtin("networks.features:Identity"),
        },
    ),
    "family": Role(
        "problem.family",
        "measureflow.icl:TaskFamily",
        {
            "linear": Builtin("icl:LinearTasks"),
            "sparse-linear": Builtin("icl:SparseLinear", "nonzero"),
            "single-index": Builtin("icl:SingleIndex", "rank", "degrees"),
            "relu-network": Builtin("icl:ReluNetwork", "width"),
            "tree": Builtin("icl:DecisionTree", "depth"),
        },
        inputs=("key", "features"),
        wrapper="measureflow.icl.family:FunctionFamily",
    ),
    "readout": Role(
        "problem.attention",
        "measureflow.icl:Readout",
        {
            "linear": Builtin("icl:LinearAttention", "layers", "heads", "solved"),
            "softmax": Builtin("icl:SoftmaxAttention", "layers", "heads"),
            "full": Builtin("icl:FullAttention", "layers", "heads", "width", "causal"),
            "ridge": Builtin("icl:Ridge", "penalty"),
        },
    ),
}


class PartTable(Table):
    """``kind`` and ``arguments``. A subclass sets ``role``, and may add arguments as typed keys.

    A built-in part's arguments may also stand beside ``kind``.
    """

    role: ClassVar[str]
    kind: str
    arguments: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        """All of the part's arguments: the typed keys that are not at their defaults too."""
        fields = type(self).model_fields
        typed = {name: value for name, value in self if value != fields[name].default}
        own = {name: value for name, value in typed.items() if name not in PartTable.model_fields}
        return own | (self.arguments or {})

    def built_options(self, key: str, context: Mapping[str, Any]) -> dict[str, Any]:
        """The options as the part takes them. This may load JAX."""
        return self.options()

    @model_validator(mode="before")
    @classmethod
    def _put_keys_in_place(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("arguments") or {}, dict):
            return table
        beside, under = dict(table), dict(table.get("arguments") or {})
        if twice := sorted(beside.keys() & under.keys() - {"kind", "arguments"}):
            raise ValueError(f"{twice[0]} is given both beside kind and in arguments")
        kind = table.get("kind", cls.model_fields["kind"].default)
        builtin = PARTS[cls.role].builtins.get(str(kind))
        names = list(builtin.keys) if builtin else []
        if builtin and cls.model_fields.keys() == PartTable.model_fields.keys():
            names += beside.keys() - cls.model_fields.keys()  # so that a misspelt one is told these
        for name in names:
            source, home = (under, beside) if name in cls.model_fields else (beside, under)
            if name in source:
                home[name] = source.pop(name)
        return beside | {"arguments": under or None}

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str, info: ValidationInfo) -> str:
        return _checked_kind(cls.role, kind, info)

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        builtins = PARTS[self.role].builtins
        if (builtin := builtins.get(self.kind)) is None:
            return self
        for name in self.options():
            if name not in builtin.keys:
                others = " or ".join(f'"{k}"' for k, row in builtins.items() if name in row.keys)
                raise ValueError(
                    f'kind = "{self.kind}" takes no {name}. '
                    + f"{name} needs kind = {others}. " * bool(others)
                    + f"It takes {', '.join(builtin.keys) or 'no arguments'}"
                )
        return self


PartSpec = str | PartTable
"""A name alone, or a table. Annotate it with :func:`part`."""


def part(role: str) -> WrapValidator:
    """The check of a key that names a part: ``loss: Annotated[PartSpec, part("loss")]``."""

    def check(value: Any, _: Any, info: ValidationInfo) -> PartSpec:
        if isinstance(value, str):
            return _checked_kind(role, value, info)
        if not isinstance(value, dict):
            raise ValueError(f"give a name, or a table with kind and arguments; got {value!r:.80}")
        table = _table_of(role).model_validate(value, context=info.context)
        return table if table.arguments or ":" in table.kind else table.kind

    return WrapValidator(check)


def kind_of(spec: PartSpec) -> str:
    return spec if isinstance(spec, str) else spec.kind


def build_part(role: str, spec: PartSpec, *, key: str | None = None, **context: Any) -> Any:
    """The part that ``spec`` names. Errors name ``key``, by default the role's own.

    ``context`` is what the problem knows, such as ``dim``. The part gets each of those that it has
    a parameter for, unless the config gives that argument or the value is None.
    """
    row, kind = PARTS[role], kind_of(spec)
    key, builtin, base = key or row.key, row.builtins.get(kind), resolve_name(row.base)
    named = resolve_name(builtin.path) if builtin else import_name(key, kind)
    arguments = {} if isinstance(spec, str) else spec.built_options(key, context)
    if builtin:
        arguments = {name: as_whole(v) for name, v in (builtin.defaults | arguments).items()}
    is_made = isinstance(named, base) and not isinstance(named, type)
    is_function = callable(named) and not isinstance(named, type) and not (is_made and row.wrapper)
    with explained(key):
        if row.inputs and is_function:
            function = with_arguments(named, arguments, context, row.inputs)
            return resolve_name(row.wrapper)(function) if row.wrapper else function
        if isinstance(named, type) and not issubclass(named, base):
            raise _not_a(base, named)
        if is_made or not callable(named):
            if arguments:
                raise InputError("it names an object that is already made, so give no arguments.")
            made = named
        else:
            made = with_arguments(named, arguments, context)()
        if not isinstance(made, base):
            raise _not_a(base, made)
    return made


def _not_a(base: type, given: Any) -> InputError:
    shown = given.__name__ if isinstance(given, type) else f"{given!r:.80}"
    article = "an" if base.__name__[0] in "AEIOU" else "a"
    return InputError(
        f"{shown} is not {article} {base.__name__}. Name a subclass of {base.__name__}, or a "
        "function that makes one."
    )


def with_arguments(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    context: Mapping[str, Any] | None = None,
    inputs: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """``function`` with ``arguments`` bound by name, if only ``inputs`` are then left to give."""
    signature = inspect.signature(function)
    known = {k: v for k, v in (context or {}).items() if v is not None}
    given = {k: v for k, v in known.items() if k in signature.parameters} | {
        name: copy.deepcopy(value) if isinstance(value, list | dict) else value
        for name, value in arguments.items()
    }
    try:
        signature.bind_partial(*inputs, **given)  # first: a misspelt name also leaves one missing
        signature.bind(*inputs, **given)
    except TypeError as error:
        first = f" It is called with ({', '.join(inputs)}) first." if inputs else ""
        raise InputError(f"{error}. It takes ({', '.join(signature.parameters)}).{first}") from None
    return functools.partial(function, **given) if given else function


def _checked_kind(role: str, kind: str, info: ValidationInfo) -> str:
    if ":" in kind:
        return find_function(kind, info)
    if kind not in (builtins := PARTS[role].builtins):
        choices = f"{', '.join(builtins)} or " if builtins else ""
        raise ValueError(f'use {choices}"module:name"; got {kind!r}')
    return kind


@functools.cache
def _table_of(role: str) -> type[PartTable]:
    table = create_model(role, __base__=PartTable)
    table.role = role
    return table
