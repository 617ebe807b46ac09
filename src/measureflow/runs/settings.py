"""From a file or a preset, and ``key=value`` overrides, to a checked config."""

import copy
import dataclasses
import datetime
import difflib
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pydantic

from measureflow.config.fields import Table
from measureflow.config.parts import PartTable
from measureflow.config.schema import Config
from measureflow.errors import InputError
from measureflow.machine import require_memory
from measureflow.networks.kernel.compiler import build_ahead
from measureflow.problems import KINDS, presets, problem_table
from measureflow.store.files import read_json
from measureflow.store.folder import RECORD, Folder, final_place
from measureflow.store.saved import CONFIG

Settings = dict[str, Any]
ConfigLike: TypeAlias = "str | Path | Mapping[str, Any] | Source"
AnyTable = TypeVar("AnyTable", bound=Table)

ORIGINS, ORIGINS_FORMAT = "origins.json", 1
_ALIKE = {"adam": ["muon"], "muon": ["adam"]}  # steppers that suit the same step and schedule
_MOST_BYTES, _MOST_LEVELS = 1_000_000, 32
# The parser's time and memory grow as the square of a dotted key's length.
_ENDLESS_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){200}"""
)


@dataclasses.dataclass(frozen=True)
class Source:
    """Settings as the user wrote them, and the folder that their relative paths start at."""

    settings: Settings
    base: Path
    paths: tuple[Path, ...] = ()  # the file that they came from, if any
    overridden_keys: tuple[str, ...] = ()
    is_stored: bool = False  # then a key that it lacks is one that its release did not have

    @classmethod
    def of(cls, config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> "Source":
        if isinstance(config, Mapping):
            config = cls(as_toml(config, "config"), Path.cwd())
        elif isinstance(config, str | os.PathLike):
            config = cls.read(config)
        elif not isinstance(config, Source):
            raise InputError(
                f"config must be a path, a preset's name or a dict; got {config!r:.80}."
            )
        if not isinstance(overrides, Mapping | None):
            raise InputError(f"overrides must map dotted keys to values; got {overrides!r:.80}.")
        return config.overridden(flattened(as_toml(overrides or {}, "")))

    @classmethod
    def read(cls, name: str | Path) -> "Source":
        """Read a TOML file or, if there is no such file, the preset of that name."""
        path = Path(name)
        if not path.is_file():
            if str(name) not in preset_names():
                raise InputError(
                    f"{name} is neither a config file nor a preset. "
                    f"The presets are {', '.join(preset_names())}."
                )
            return cls(tomllib.loads(preset_text(str(name))), Path.cwd())
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise InputError(
                    f"{path} is over 1 MB, the limit for a config. Is it the right file?"
                )
            settings = _parsed(path.read_text("utf-8-sig"), str(path))
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from error
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        if not settings:
            raise InputError(f"{path} is empty. `measureflow init PRESET` prints a config.")
        folder = path.resolve().parent
        is_stored = path.name == CONFIG and Folder(folder, "run").holds == "run"
        return cls(settings, folder, (path,), is_stored=is_stored)

    def overridden(self, overrides: Mapping[str, Any]) -> "Source":
        """These settings, with each dotted key of ``overrides`` set, or unset by None."""
        settings = copy.deepcopy(self.settings)
        for key, value in overrides.items():
            _assign(settings, key, as_toml(value, key, key.count(".")))
        keys = (*self.overridden_keys, *overrides)
        return dataclasses.replace(self, settings=settings, overridden_keys=keys)

    def config(self) -> Config:
        """The checked config, with every default filled in."""
        problem, optimizer = (self.settings.get(name, {}) for name in ("problem", "optimizer"))
        for name, table in (("problem", problem), ("optimizer", optimizer)):
            if not isinstance(table, dict):
                raise InputError(f"{name} must be a table: write [{name}], then its keys.")
        kind = problem.get("kind", "icfl")
        if kind not in list(KINDS):
            raise InputError(f"problem.kind must be one of {', '.join(KINDS)}; got {kind!r}.")
        if self.is_stored:
            problem = {**problem_table(kind).unversioned, **problem}
        checked = self.validated(problem_table(kind), problem, ("problem",))
        suited = checked.default_optimizer()
        usual = suited.get("kind", "sgd")
        if optimizer.get("kind") in (None, usual, *_ALIKE.get(usual, ())):
            given = optimizer.get("arguments")
            given = given if isinstance(given, dict) else {}
            optimizer = {k: v for k, v in suited.items() if k not in given} | optimizer
        return self.validated(Config, self.settings | {"problem": checked, "optimizer": optimizer})

    def validated(
        self, table: type[AnyTable], settings: Settings, prefix: tuple[str, ...] = ()
    ) -> AnyTable:
        context = {"base": self.base, "origins": _origins(self.base)}
        try:
            return table.model_validate(settings, context=context)
        except pydantic.ValidationError as error:
            lines = [_explain(table, prefix, mistake) for mistake in error.errors()[:5]]
            raise InputError("\n".join(lines)) from error


def memory_of(config: Config) -> float:
    return config.problem.memory_estimate(8 if config.dtype == "float64" else 4)


def require_room_in_memory(config: Config) -> None:
    """Asked where the run will take place, which for a cluster is not where it was planned."""
    needed = memory_of(config)
    keys = [
        f"problem.{key}"
        for key, halved in _with_a_size_halved(config.problem)
        if memory_of(config.model_copy(update={"problem": halved})) < 0.9 * needed
    ]
    fix = f"Lower {' or '.join(keys) or 'the number of particles'}."
    require_memory(needed, "This run", fix, devices=config.devices)


def _with_a_size_halved(table: AnyTable) -> Iterator[tuple[str, AnyTable]]:
    for name, value in table:
        if type(value) is int and value > 1:
            yield name, table.model_copy(update={name: value // 2})
        elif isinstance(value, Table):
            for key, inner in _with_a_size_halved(value):
                yield f"{name}.{key}", table.model_copy(update={name: inner})


def build_kernels_ahead(config: Config) -> None:
    """Call this before JAX is imported, so that the two overlap."""
    if config.backend != "xla":
        for name, bits in config.problem.kernels(64 if config.dtype == "float64" else 32):
            build_ahead(name, bits)


def as_toml(value: Any, key: str, depth: int = 0) -> Any:
    """Python's and NumPy's near equivalents as the values that a config file could hold."""
    if depth > _MOST_LEVELS:
        raise _too_deep(key)
    if isinstance(value, Mapping):
        prefix = key and f"{key}."
        return {str(n): as_toml(item, f"{prefix}{n}", depth + 1) for n, item in value.items()}
    if hasattr(value, "tolist"):
        return as_toml(value.tolist(), key, depth)
    if isinstance(value, list | tuple | range):
        return [as_toml(item, key, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())
    if not isinstance(value, str | int | float | datetime.date | datetime.time | None):
        raise InputError(
            f"{key} is a {type(value).__name__}, which a run folder cannot store. Give a number, "
            'text, a list or a dict; name a function as "module:function", and data by its file.'
        )
    return value


def _parsed(text: str, source: str) -> Settings:
    if _ENDLESS_KEY.search(text):
        raise _too_deep(source)
    try:
        return as_toml(tomllib.loads(text), "")
    except RecursionError:
        raise _too_deep(source) from None


def _too_deep(what: str) -> InputError:
    return InputError(f"{what:.200} nests tables or lists over {_MOST_LEVELS} deep, the limit.")


def _assign(settings: Settings, key: str, value: Any) -> None:
    """A number in ``key`` picks one of a list of tables, counting from 0."""
    names, table = key.split("."), typing.cast(Any, settings)
    for depth, name in enumerate(names):
        place: Any = name
        if isinstance(table, list):
            if not (name.isdecimal() and (place := int(name)) < len(table)):
                raise InputError(
                    f"Cannot set {key}: {names[depth - 1]} is a list of {len(table)}. "
                    f"Name an entry by its number from 0, as in {names[depth - 1]}.0."
                )
        elif not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {names[depth - 1]} is a value, not a table.")
        else:
            table.setdefault(name, {})
        if depth < len(names) - 1:
            if isinstance(table[place], str) and names[depth + 1] in PartTable.model_fields:
                table[place] = {"kind": table[place]}
            table = table[place]
        elif value is None:
            del table[place]
        else:
            table[place] = value


def _origins(folder: Path) -> dict[Path, Path]:
    """For a run folder's copy of each module, where the user keeps it."""
    if not ((folder / ORIGINS).exists() and (folder / RECORD).exists()):
        return {}
    origins, folder = {}, folder.resolve()
    for name, places in read_json(folder / ORIGINS, ORIGINS_FORMAT, ["modules"])["modules"].items():
        paths = [Path(os.path.normpath(final_place(folder) / place)) for place in places]
        origins[folder / name] = next(filter(os.path.isfile, paths), paths[-1])
    return origins


def _explain(table: type[Table], prefix: tuple[str, ...], mistake: Any) -> str:
    place = mistake["loc"]
    key = ".".join(str(name) for name in prefix + place if name != "[key]") or "config"
    if mistake["type"] == "extra_forbidden":
        for name in place[:-1]:
            if name in table.model_fields:  # and not a list's index or a metric's name
                table = next(_tables_in(table.model_fields[name].annotation))
        known = list(table.model_fields)
        if close := difflib.get_close_matches(str(place[-1]).lower(), known, n=1):
            return f"Unknown key {key}. Did you mean {close[0]}?"
        return f"Unknown key {key}. The keys here are {', '.join(known)}."
    if mistake["type"] == "missing":
        return f"{key} is missing, and has no default."
    if mistake["type"] == "value_error":
        return f"{key}: {str(mistake['ctx']['error']).rstrip('.')}."
    if mistake["type"] == "list_type" and key == "events":
        return "events is a list of tables: write [[events]] above each, then its keys."
    if mistake["type"] == "model_type":
        return f"{key} must be a table: write [{key}], then its keys."
    return f"{key} {mistake['msg'].removeprefix('Input ')}; got {mistake['input']!r:.80}."


def _tables_in(annotation: Any) -> Iterator[type[Table]]:
    for inner in typing.get_args(annotation):
        yield from _tables_in(inner)
    if not typing.get_args(annotation) and Table in getattr(annotation, "__mro__", ()):
        yield annotation


def preset_names() -> list[str]:
    return list(presets())


def preset_text(name: str) -> str:
    if name not in preset_names():
        raise InputError(f"There is no preset {name!r}. Choose from {', '.join(preset_names())}.")
    return presets()[name].read_text("utf-8")


def parse_value(text: str) -> Any:
    """A TOML value, or else the text itself, so that words need no quotes on a command line."""
    try:
        return _parsed(f"value = {text}", "A value")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Nested tables as one mapping with dotted keys."""
    flat: Settings = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
