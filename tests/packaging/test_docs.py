"""The manual says only what the code accepts."""

import re
import shlex

import pytest

from support.runs import ROOT
from trigger_tools.benchmark.calibration import calibrated
from trigger_tools.commands.cli import COMMANDS
from trigger_tools.commands.flags import build_parser, read_options
from trigger_tools.commands.options_page import options_page
from trigger_tools.scanning.verification import calibration

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = sorted((ROOT / "recipes").rglob("*.yaml"))
COMMAND = re.compile(r"(?:trigger[-_]tools |scripts/)([a-z]+_[a-z]+)(?:\.py)?(.*)")


def commands_in(text):
    return [match.groups() for line in text.replace("\\\n", " ").splitlines() if (match := COMMAND.search(line))]


SHELL = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
TYPED = [command for text in [*SHELL, *(recipe.read_text() for recipe in RECIPES)] for command in commands_in(text)]


@pytest.mark.parametrize(("name", "arguments"), TYPED)
def test_every_command_parses(name, arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    given = vars(build_parser(name, COMMANDS[name]).parse_args(shlex.split(arguments, comments=True)))
    assert isinstance(read_options(COMMANDS[name], given), COMMANDS[name])


def test_every_command_and_recipe_is_among_those():
    assert {name for name, _ in TYPED} == set(COMMANDS)
    assert all(any(str(recipe.relative_to(ROOT)) in arguments for _, arguments in TYPED) for recipe in RECIPES)


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == options_page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"(?<!\\)\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], target


def test_the_scans_threshold_is_the_one_that_its_development_set_gives():
    assert calibration() == calibrated(ROOT / "results/scan/development.json")
