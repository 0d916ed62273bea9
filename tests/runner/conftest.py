import pytest

from tests.experiments import copy_experiment, make_experiment, np


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    folder = make_experiment(tmp_path_factory.mktemp("first"))
    result = np(folder, "run")
    assert result.status == 0, result.err
    return folder, result


@pytest.fixture
def finished(first_run, tmp_path):
    """An experiment that has run, in a workspace that has since been copied elsewhere."""
    return copy_experiment(first_run[0], tmp_path / "workspace")
