"""The manual is true: its code runs, its links resolve, and its settings and reference match the package."""

import ast
import dataclasses
import importlib.util
import inspect
import itertools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import minitensor as mt
from minitensor.config.population import PopulationSettings
from minitensor.rl import configuration, registry
from minitensor.rl.runners.layout import RUNNERS
from tests.conftest import needs
from tests.processes import ROOT, environment, python

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
TUTORIAL = "docs/tutorial.md"
QUICK_PAGES = ("README.md", "docs/library.md", "docs/rl.md", "docs/tasks.md")
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


# Code blocks


def python_code(page):
    return "\n".join(code for language, _, code in BLOCK.findall(read(page)) if language == "python")


@pytest.mark.parametrize("page", PAGES)
def test_no_code_block_escapes_these_tests(page):
    assert "```" not in prose(page)
    assert {block[0] for block in BLOCK.findall(read(page))} <= {
        "python",
        "bash",
        "c",
        "toml",
        "json",
        "text",
    }


@pytest.mark.parametrize(
    "page",
    [
        page if page in QUICK_PAGES else pytest.param(page, marks=pytest.mark.slow)
        for page in PAGES
        if python_code(page) and page != TUTORIAL
    ],
)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    if "stable_baselines3" in python_code(page):
        needs(importlib.util.find_spec("stable_baselines3"), "Stable-Baselines3")
    if "mpe2" in python_code(page) and sys.version_info < (3, 11):
        pytest.skip("PettingZoo needs Python 3.11")
    result = python("-c", python_code(page), cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_tutorial_ends_with_a_c_program_that_parks_the_carriage(tmp_path):
    needs(shutil.which("cc") and shutil.which("bash"), "a C compiler and bash")
    variables = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    interpreters = {"bash": ["bash", "-ec"], "python": [sys.executable, "-c"]}
    for language, file_name, code in BLOCK.findall(read(TUTORIAL)):
        if file_name:
            (tmp_path / file_name).write_text(code, encoding="utf-8")
            continue
        command = [*interpreters[language], code]
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "warning" not in (result.stdout + result.stderr).lower()
    assert abs(float(re.fullmatch(r"parked at (\S+) m\n", result.stdout)[1])) < 0.1


# Links


def links(page):
    """The text, the file and the anchor of each link within the repository."""
    found = re.findall(r"\[([^\[\]]*)\]\(([^)\s]+)\)", prose(page))
    found += [("", source) for source in re.findall(r'src="(.+?)"', prose(page))]
    for text, target in found:
        if not target.startswith("https://"):
            path, _, anchor = target.partition("#")
            yield text, ((ROOT / page).parent / path if path else ROOT / page), anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for text, path, anchor in links(page):
        assert path.is_file(), f"[{text}] leads to {path}"
        assert not anchor or anchor in anchors(path), f"[{text}] leads to {path.name}#{anchor}"


@pytest.mark.parametrize("page", ["docs/training-step.md", "docs/architecture.md", "docs/backward-passes.md"])
def test_a_link_that_names_code_leads_to_its_definition(page):
    for text, path, _ in links(page):
        if path.suffix == ".py" and re.fullmatch(r"`[\w.]+(?<!\.py)`", text):
            for name in text.strip("`").split("."):
                assert re.search(rf"(class|def) {name}\b", read(path)), f"{path.name} has no {name}"


def test_the_readme_lists_every_page():
    listed = {path.resolve() for _, path, _ in links("README.md")}
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= listed


# Settings


def documented_defaults():
    """The Default cell of each row of the page's tables of settings."""
    tables = re.findall(r"(?m)^\| Key \| Default \|.*\n.*\n((?:\|.*\n)+)", read("docs/settings.md"))
    rows = [row.split(" | ") for table in tables for row in table.splitlines()]
    cells = [(name, row[1]) for row in rows for name in re.findall(r"`(\w+)`", row[0])]
    assert len(dict(cells)) == len(cells), "a setting is listed twice"
    return dict(cells)


def default_for(algo, cell):
    """A cell is the usual default, and then the exceptions, as in "1; d4pg, rainbow: 3"."""
    usual, *exceptions = cell.split("; ")
    for exception in exceptions:
        algos, _, value = exception.partition(": ")
        if algo in algos.split(", "):
            return value
    return usual


def as_typed(value):
    return str(list(value) if isinstance(value, tuple) else value).lower() or '""'


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_the_settings_page_has_each_default(algo):
    agent = registry.ALGORITHMS[algo]
    defaults = registry.defaults_of(agent) | agent.replay_defaults | {"runner": agent.runner}
    cells = documented_defaults()
    documented = {name: default_for(algo, cells[name]) for name in defaults}
    assert documented == {name: as_typed(value) for name, value in defaults.items()}


def test_the_settings_page_lists_every_setting_and_no_other():
    names = {
        "runner",
        "demos",
        "teacher",
        "init",
        "env_kwargs",
        "eval_env",
        "eval_env_kwargs",
        "mpi",
        *configuration.EXECUTION,
        *PopulationSettings.names(),
    }
    for agent, runner in itertools.product(registry.ALGORITHMS.values(), RUNNERS):
        names |= registry.defaults_of(agent, runner, is_game=True).keys()
    assert documented_defaults().keys() == names


def test_the_settings_page_lists_what_is_tunable():
    fields = [dataclasses.fields(agent.settings_type) for agent in registry.ALGORITHMS.values()]
    tunable = {field.name for field in itertools.chain(*fields) if field.metadata["tunable"]}
    listed = re.search(r"(?s)These are tunable:(.*?)\n\n", read("docs/settings.md"))[1]
    assert set(re.findall(r"`(\w+)`", listed)) == tunable


def test_the_settings_pages_example_file_is_accepted(tmp_path):
    (example,) = [code for language, _, code in BLOCK.findall(read("docs/settings.md")) if language == "toml"]
    (tmp_path / "example.toml").write_text(example, encoding="utf-8")
    with mt.rl.Trainer(config=tmp_path / "example.toml") as trainer:
        assert trainer.steps == 20_000
        assert trainer.env.unwrapped.g == 9.81


# The API reference


def reference():
    """The members that the reference lists, by the dotted name of each entry."""
    entries = {}
    for name, options in re.findall(r"(?m)^::: (\S+)\n((?:    .*\n)*)", read("docs/reference.md")):
        entries[name] = re.findall(r"\w+", options.partition(" members:")[2])
    return entries


def find(name):
    """`minitensor.capture` is both a module and a function, so the reference names the module too."""
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def documented_attributes(source):
    """The names whose assignment is followed by a string."""
    for node in ast.walk(ast.parse(textwrap.dedent(source))):
        body = node.body if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.If) else []
        for first, second in itertools.pairwise(body):
            is_string = isinstance(second, ast.Expr) and isinstance(second.value, ast.Constant)
            if is_string and isinstance(first, ast.Assign | ast.AnnAssign):
                target = first.targets[0] if isinstance(first, ast.Assign) else first.target
                yield ast.unparse(target).removeprefix("self.")


def has_docstring(owner, member):
    value = inspect.getattr_static(owner, member, None)
    if inspect.isfunction(value) or isinstance(value, property):
        return bool(value.__doc__)
    classes = [base for base in owner.__mro__ if base.__module__.startswith("minitensor")]
    return any(member in documented_attributes(inspect.getsource(base)) for base in classes)


def public_names():
    for package in (mt, mt.optim, mt.rl, mt.tasks, mt.vision):
        yield from (f"{package.__name__}.{name}" for name in package.__all__)


@pytest.mark.parametrize("name", list(public_names()))
def test_a_public_name_has_a_docstring_and_is_in_the_reference(name):
    value = find(name)
    assert any(find(entry) is value for entry in reference())
    if name == "minitensor.tasks.State":  # an alias, whose __doc__ is tuple's
        assert "State" in documented_attributes(inspect.getsource(mt.tasks.copies))
    elif inspect.ismodule(value):
        assert value.__doc__
    else:  # the source is read, because a dataclass makes up a __doc__
        definition = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
        assert ast.get_docstring(definition)


def test_each_member_in_the_reference_has_a_docstring():
    members = [(name, member) for name, listed in reference().items() for member in listed]
    assert len(members) > 100
    assert [f"{name}.{member}" for name, member in members if not has_docstring(find(name), member)] == []
