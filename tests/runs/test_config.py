import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from measureflow.errors import InputError
from measureflow.runs.portable import detach
from measureflow.runs.settings import Source, parse_value, preset_names


@pytest.mark.parametrize("name", preset_names())
def test_a_printed_preset_is_a_config_and_filling_it_in_is_final(name, cli, tmp_path):
    config = Source(tomllib.loads(cli("init", name).out), tmp_path).config()
    assert (
        config == Source.read(name).config() == Source(detach(config).settings, tmp_path).config()
    )


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("problem.widht=3", "Unknown key problem.widht. Did you mean width?"),
        ("problem.teacher.Width=3", "Did you mean width?"),
        ("birth_death.zzz=3", "The keys here are tolerance"),
        ("problem.width=many", "problem.width should be a valid integer; got 'many'"),
        ("problem.width=true", "problem.width should be a valid integer"),
        ("problem.width=3", "problem.width is 3. Raise it to at least 5"),
        ("steps=1.5", "steps should be a valid integer"),
        ("steps=1e10", "steps should be less than"),
        ("steps=-1", "steps should be greater than or equal to 0"),
        ("optimizer.step_size=nan", "optimizer.step_size should be a finite number"),
        ("optimizer.kind=rmsprop", "optimizer.kind: use sgd, adam, muon, langevin, "),
        ("optimizer.temperature=1", 'temperature needs kind = "langevin"'),
        ("optimizer.layer_rates.a=[[5,1]]", "rise from 0"),
        ("problem.kind=[1]", "problem.kind must be one of"),
        ("problem.activation=gleu", "problem.activation: use sin+cos, sigmoid"),
        ("problem.prompt_length=4", "problem.prompt_length is 4"),
        ("problem.true_prompts=true", 'needs model = "attention"'),
        ("problem.init=absent.npz", "problem.init: there is no file"),
        ("problem.width=100000000000", "GB of memory"),
        ("problem.evaluation_size=2e9", "or problem.evaluation_size."),
        ("events=[{kind='perturbation',modes=2e12}]", "Lower modes"),
        ("optimizer={kind='lbfgs',history=2e9}", "Lower history"),
        ("events.kind=perturbation", "write [[events]]"),
        ("problem.teacher.width=2e9", "or problem.teacher.width."),
        ("problem=3", "problem must be a table"),
        ("birth_death=true", "birth_death must be a table"),
        ("steps.x=3", "steps is a value"),
        ("steps", "--set takes key=value"),
    ],
)
def test_a_mistake_names_its_key_and_writes_nothing(setting, words, cli, tmp_path):
    outcome = cli("run", "icfl", "--set", setting, "--out", tmp_path / "run")
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": np.ones((500, 5)), "w": np.ones((499, 20))}, "with the shapes"),
        ({"a": np.ones((500, 5)), "w": np.ones((500, 7))}, "input_dim = 7"),
        ({"a": np.ones((500, 5))}, "no array 'w'"),
        ({"a": np.full((500, 5), np.nan), "w": np.ones((500, 20))}, "finite"),
        ({"a": np.array([{}]), "w": np.ones((500, 20))}, "plain arrays"),
    ],
)
def test_a_wrong_array_is_refused(arrays, words, cli, tmp_path):
    np.savez(tmp_path / "start.npz", **arrays)
    outcome = cli(
        "run", "icfl", "--set", f"problem.init={tmp_path}/start.npz", "--out", tmp_path / "run"
    )
    assert outcome.status == 2
    assert words in outcome.err


def test_an_evaluation_that_would_take_days_is_refused(cli, tmp_path):
    outcome = cli(
        "run", "transformer", "--set=problem.evaluation_size=2e9", "--out", tmp_path / "o"
    )
    assert (outcome.status, "the limit is 134,217,728" in outcome.err) == (2, True)


@pytest.mark.parametrize("depth", [40, 100_000])
def test_deep_nesting_is_refused_however_it_is_given(depth, tmp_path):
    path, tree = tmp_path / "c.toml", 1
    for _ in range(min(depth, 5000)):
        tree = {"a": tree}
    keys = ("a." * depth + "a", '"a" . ' * depth + "a")
    values = ("[" * depth + "]" * depth, "{a=" * depth + "1" + "}" * depth)
    for text in (f"{keys[0]} = 1", f"[{keys[1]}]", *(f"a = {value}" for value in values)):
        path.write_text(text)
        with pytest.raises(InputError, match="over 32 deep"):
            Source.read(path)
    for given in [(tree,), ("icfl", tree), ("icfl", {keys[0]: 1})]:
        with pytest.raises(InputError, match="over 32 deep"):
            Source.of(*given)
    with pytest.raises(InputError, match="over 32 deep"):
        parse_value(values[0])


def test_a_config_saved_on_windows_reads_the_same(small, tmp_path):
    windows = tmp_path / "windows.toml"
    windows.write_text(small.read_text(), "utf-8-sig", newline="\r\n")
    assert Source.read(windows).config() == Source.read(small).config()


def test_whole_numbers_may_be_written_as_floats():
    settings = {
        "steps": 1e4,
        "problem.width": 64.0,
        "birth_death.window": 1e2,
        "sweep.seeds": [1e1],
    }
    config = Source.of("icfl", settings).config()
    numbers = config.steps, config.problem.width, config.birth_death.window, *config.sweep.seeds
    assert repr(numbers) == "(10000, 64, 100, 10)"


def test_a_repeated_override_is_said(cli, tmp_path):
    outcome = cli("run", "icfl", "--set=steps=1", "--set=steps=-2", "--out", tmp_path / "run")
    assert "--set gives steps more than once" in outcome.err
    assert "got -2" in outcome.err


def test_an_empty_file_is_not_taken_for_the_defaults(cli, tmp_path):
    (tmp_path / "empty.toml").touch()
    assert "is empty" in cli("run", tmp_path / "empty.toml", "--out", tmp_path / "run").err


@pytest.mark.parametrize(("inherited", "used"), [("1", "3"), ("0", "0")])
def test_xla_logs_only_for_a_user_who_asks(inherited, used, cli, monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", inherited)
    cli("--version")
    assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == used


def test_help_and_config_errors_never_load_jax(tmp_path):
    program = (
        "import sys, contextlib; from measureflow.cli.main import main\n"
        "for words in (['--help'], ['init', 'icfl'], ['run', 'icfl', '--set=x=1', '--out=o']):\n"
        "    with contextlib.suppress(SystemExit): main(words)\n"
        "sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
