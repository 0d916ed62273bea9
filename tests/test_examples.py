"""The examples in projects/."""

import re
from pathlib import Path

import pytest

import np_cli
from np_cli.config.steps import STEP_KINDS
from tests.experiments import np

REPOSITORY = Path(__file__).parents[1]
PROJECTS = np_cli.Workspace(REPOSITORY).projects.values()
EXPERIMENTS = {experiment.name: experiment for project in PROJECTS for experiment in project.experiments.values()}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_is_valid_and_listed(name):
    result = np(REPOSITORY, "validate", f"projects/{name}")
    assert result.status == 0, result.err
    assert f"`{name}`" in (REPOSITORY / "projects/README.md").read_text()


def test_every_step_has_one():
    used = {step.partition("[")[0] for experiment in EXPERIMENTS.values() for step in experiment.validate().steps}
    assert used == set(STEP_KINDS)


def test_the_list_names_no_other():
    listed = re.findall(r"^\| `(.+?)`", (REPOSITORY / "projects/README.md").read_text(), re.MULTILINE)
    assert set(listed) <= set(EXPERIMENTS)
