"""The manual stays true: its examples run, and what it names exists."""

import json
import re
import shlex
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import sklearn
import typer

import measureflow as mf
from measureflow.activations import NAMED
from measureflow.cli.main import app
from measureflow.config.fields import Table
from measureflow.config.parts import PARTS
from measureflow.config.schema import Config
from measureflow.fewshot.tables import example
from measureflow.fewshot.training import selection
from measureflow.problems import KINDS, presets, problem_table
from measureflow.runs.settings import Source
from measureflow.runs.sweeps.plan import plan_sweep

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMANDS = typer.main.get_command(app).commands

# Added to each command that has the option, unless the page shows what it prints.
TINY = {"--set": "steps=2", "--seeds": "0", "--max-steps": "2"}


class Block(NamedTuple):
    language: str
    text: str


def blocks(page):
    return [Block(*found) for found in FENCE.findall(page.read_text())]


class Reader:
    """Follows a page from top to bottom, in the current folder."""

    def __init__(self, cli, monkeypatch, request):
        self.cli, self.monkeypatch, self.request = cli, monkeypatch, request
        self.namespace = {"__name__": "__main__"}
        self.configs, self.used, self.scheduler = set(), set(), None

    def python(self, text):
        if not self.saved(text):
            exec(compile(text, "example", "exec"), self.namespace)

    def toml(self, text):
        if name := self.saved(text):
            self.configs.add(name)
        source = Source.read(name) if name else Source.of(tomllib.loads(text), None)
        assert plan_sweep(source, None, None).configs

    def sh(self, text):
        for line in text.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                getattr(self, f"_{words[0]}")(*words[1:])

    def console(self, text):
        for session in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            line, *shown = session.splitlines()
            printed = self.printed(shlex.split(line)[1:]).splitlines()
            if shown[-1] == "...":
                shown, printed = shown[:-1], printed[: len(shown) - 1]
            assert list(map(without_digits, printed)) == list(map(without_digits, shown))

    def saved(self, text):
        """The file that the block's first line names, if it names one."""
        if named := re.match(r"# (\w+\.(?:py|toml))(, continued)?\n", text):
            with Path(named[1]).open("a" if named[2] else "w") as file:
                file.write(text + "\n")
            sys.modules.pop(Path(named[1]).stem, None)
            self.request.addfinalizer(lambda: sys.modules.pop(Path(named[1]).stem, None))
            return named[1]

    def printed(self, words):
        outcome = self.cli(*words)
        assert outcome.status == 0, f"{shlex.join(words)}\n{outcome.err}"
        self.used.update(words)
        return outcome.out

    def _measureflow(self, *words):
        words, target = list(words), None
        if ">" in words:
            *words, _, target = words
        if "--scheduler" in words:
            words[words.index("--scheduler") + 1] = self.scheduler.scheduler_address
        options = {flag for parameter in COMMANDS[words[0]].params for flag in parameter.opts}
        tiny = [word for pair in TINY.items() if pair[0] in options for word in pair]
        if words[:2] == ["run", "icfl-exact"]:
            tiny += ["--set", "problem.width=64"]
        with self.monkeypatch.context() as patch:
            if words[0] in ("run", "sweep"):  # drawing would take a third of this file's time
                patch.setattr("measureflow.report.folder.write_report", lambda *_: None)
            out = self.printed([*words, *tiny])
        if target:
            Path(target).write_text(out)

    def _cd(self, folder):
        self.monkeypatch.chdir(folder)

    def _dask(self, role, *words):
        """The page's addresses are only examples, so a cluster in this process stands in."""
        from distributed import LocalCluster
        from distributed.cli import dask_scheduler, dask_worker

        command = {"scheduler": dask_scheduler, "worker": dask_worker}[role].main
        command.make_context(role, list(words))  # which only parses
        if self.scheduler is None:
            self.scheduler = LocalCluster(
                n_workers=1,
                threads_per_worker=1,
                processes=False,
                protocol="tcp",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
            )
            self.request.addfinalizer(self.scheduler.close)

    # These install packages or take minutes, so they are held only to naming what exists.

    def _pip(self, verb, package):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert package in (".", *(f".[{extra}]" for extra in project["optional-dependencies"]))

    def _make(self, target, *variables):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()

    def _python(self, script, *words):
        assert (ROOT / script).is_file()


def without_digits(line):
    return re.sub(r"(?<![\w/])-?\d[\d.]*(e[-+]\d+)?(?![\w/])", "#", line)


@pytest.fixture
def small_fits(tmp_path_factory, monkeypatch):
    """Fewer of the example's rows, and one candidate on one fold, since each compiles anew."""
    folder, table = tmp_path_factory.mktemp("data"), pd.read_csv(example._DATA / "tecator.csv")
    kept = table["task"].isin(table["task"].unique()[:25]) & (table["channel"] % 10 == 0)
    table[kept].to_csv(folder / "tecator.csv", index=False)
    (folder / "tecator.txt").touch()
    monkeypatch.setattr(example, "_DATA", folder)
    candidates = selection.candidates_for
    monkeypatch.setattr(
        selection,
        "candidates_for",
        lambda *table: [found for found in candidates(*table) if found.name == "sparse"],
    )
    monkeypatch.setattr(selection, "_ENOUGH_HELD_OUT", 1)


@pytest.mark.usefixtures("small_fits")
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_every_block_runs(page, tmp_path, cli, monkeypatch, request):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reader = Reader(cli, monkeypatch, request)
    with sklearn.config_context():  # which an example may change
        for language, text in blocks(page):
            assert language in ("python", "toml", "sh", "console")
            getattr(reader, language)(text)
    assert reader.configs <= reader.used, "a config that the page saves is never run"
    for path in tmp_path.rglob("summary.json"):
        assert json.loads(path.read_text())["status"] in ("finished", "converged"), path


def test_the_page_of_parts_runs_a_users_part_in_every_role():
    configs = [b.text for b in blocks(ROOT / "docs" / "extending.md") if b.language == "toml"]
    assert all(re.match(r"# \w+\.toml", text) for text in configs)
    for role in PARTS.values():
        key = role.key.rpartition(".")[2]
        assert re.search(rf'\b{key}(\]+\n\w+| = {{ kind)? = "mine:', "".join(configs)), key


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_the_paper_map_names_real_tests():
    source = "\n".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "papers.md").read_text())
    assert len(named) > 20
    assert [name for name in named if f"def {name}(" not in source] == []


def test_every_public_name_flag_and_key_is_documented():
    names = {*mf.__all__, *mf.icl.__all__, *mf.landscape.__all__, *mf.sparse.__all__}
    names |= {*mf.parts.__all__, *mf.supervised.__all__, *mf.testing.__all__, *presets(), *COMMANDS}
    for command in COMMANDS.values():
        names |= {flag for option in command.params for flag in option.opts if flag[:2] == "--"}
    assert sorted(name for name in names if not re.search(rf"(?<!\w){name}\b", MANUAL)) == []


def test_the_config_reference_has_every_key_and_built_in_part():
    def tables(base):
        return [table for child in base.__subclasses__() for table in (child, *tables(child))]

    names = {key for table in (Config, *map(problem_table, KINDS)) for key in table.model_fields}
    names |= {key for t in tables(Table) if "measureflow" in t.__module__ for key in t.model_fields}
    for role in PARTS.values():
        names |= {word for name, row in role.builtins.items() for word in (name, *row.keys)}
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "config.md").read_text()))
    assert sorted(name for name in names if not re.search(rf"\b{name}\b", quoted)) == []


def test_the_manuals_table_of_activations_is_the_librarys():
    section = (ROOT / "docs" / "config.md").read_text().split("## Activations")[1].split("##")[0]
    listed = {
        name: (fused == "yes", exact == "yes")
        for names, fused, exact in re.findall(r"^\| (`.*`) \| (\w+) \| (\w+) \|", section, re.M)
        for name in re.findall(r"`(.*?)`", names)
    }
    assert listed == {name: (bool(row.jet), row.closed_form) for name, row in NAMED.items()}
