import pytest

from tests.experiments import copy_experiment, make_experiment, np

# The middle trial fails, since its rule matches no module.
SWEEP = """\
steps: [graph_quantize]
evaluate:
  - {target_model: OUTPUT_MODEL, metrics: [SNR]}
sweep:
  graph_quantize[0].mixed_precision.by_name:
    - {}
    - {clasifier: null}
    - {hidden: null}
"""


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


@pytest.fixture(scope="session")
def first_sweep(tmp_path_factory):
    folder = make_experiment(tmp_path_factory.mktemp("sweep"), SWEEP)
    return folder, np(folder, "run")


@pytest.fixture
def swept(first_sweep, tmp_path):
    return copy_experiment(first_sweep[0], tmp_path / "workspace")
