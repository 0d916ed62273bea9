import subprocess
import sys

from np_cli.optimize.handlers import catalog, reference
from np_cli.optimize.handlers.program.registry import PROGRAM_RULES
from np_cli.optimize.handlers.registry import GRAPH_RULES
from np_cli.targets.lookup import graph_support


def test_the_catalog_lists_exactly_the_registered_rules():
    assert sorted(rule.name for rule in GRAPH_RULES) == sorted(catalog.GRAPH_HANDLERS)
    assert sorted(rule.name for rule in PROGRAM_RULES) == sorted(catalog.PROGRAM_HANDLERS)
    assert len(set(catalog.HANDLER_NAMES)) == 86


def test_each_handler_is_its_own_function_with_its_own_description():
    rules = [*GRAPH_RULES, *PROGRAM_RULES]
    assert len({rule.rewrite for rule in rules}) == len({rule.rewrite.__doc__ for rule in rules} - {None}) == 86


def test_only_target_dependent_handlers_are_ever_off():
    for target in ("onnxruntime", "xnnpack", "vllm"):
        assert set(graph_support(target).handlers) - set(graph_support(target).default_handlers) <= set(
            catalog.TARGET_DEPENDENT
        )


def test_the_reference_page_is_current(pytestconfig):
    assert (pytestconfig.rootpath / reference.PAGE).read_text(encoding="utf-8") == reference.render()


def test_the_catalog_is_light_and_rewriting_onnx_needs_no_pytorch():
    code = """import sys
import np_cli.optimize.handlers.catalog
assert not {"numpy", "onnx"} & set(sys.modules)
import np_cli.optimize.graph
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
