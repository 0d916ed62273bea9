import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from np_cli.config.reference import generated_files, json_schemas
from tests.config.test_recipe import FULL_DETAIL
from tests.experiments import RUN, np, write_inputs

EXAMPLES = Path(__file__).parents[2] / "projects"


def test_the_schemas_and_the_reference_have_not_drifted():
    stale = [path.name for path, text in generated_files().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `python -m np_cli.config.reference`."


def test_every_scaffold_and_example_points_at_a_local_schema_that_accepts_it(tmp_path):
    write_inputs(tmp_path)
    np(tmp_path, "models", "register", "model.onnx")
    np(tmp_path, "datasets", "register", "evaluation.npz")
    np(tmp_path, "projects", "create", "p", "--model", "model", "--evaluation", "evaluation", "--shape", "x=1x64")
    np(tmp_path, "experiments", "create", "e")
    np(tmp_path, "experiments", "detail", "projects/p/e")
    scaffolds = list(tmp_path.rglob("*.yaml"))
    assert len(scaffolds) == 5
    for path in [*scaffolds, *EXAMPLES.glob("*/project.yaml"), *EXAMPLES.glob("*/*/run*.yaml")]:
        schema = path.parent / re.match(r"# yaml-language-server: \$schema=(.+)", path.read_text())[1]
        jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(schema.read_text()))


@pytest.mark.parametrize(
    ("name", "good", "old", "new"),
    [
        ("run", RUN, "scheme", "shceme"),
        ("run", RUN, "W8-A8", "W3"),
        ("run", RUN + "    require: {SNR: 15, TOP1_ACCURACY: {max_drop: 0.01}}\n", "max_drop", "drop"),
        ("run.detail", FULL_DETAIL.replace("{42:", '{"42":'), "INT4", "INT3"),
        ("run.detail", FULL_DETAIL.replace("{42:", '{"42":'), "profile[1]", "profiles[1]"),
    ],
    ids=range(5),
)
def test_a_schema_tells_good_from_bad(name, good, old, new):
    validator = jsonschema.Draft202012Validator(json_schemas()[f"{name}.schema.json"])
    validator.validate(yaml.safe_load(good))
    assert not validator.is_valid(yaml.safe_load(good.replace(old, new)))
