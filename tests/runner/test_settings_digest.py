import pytest

from np_cli.runner.inputs import step_inputs
from np_cli.runner.settings_digest import settings_digest
from np_cli.workspace.create import write_detail
from np_cli.workspace.experiment import load_experiment
from tests.experiments import make_experiment

HANDLERS = "graph_optimize[0].pattern_handlers=[PatternHandler{}, PatternHandler{}]"
RULES = "graph_quantize[0].mixed_precision.by_name="
INT4_RULE = RULES + "{hidden: {weight: {dtype: INT4}}}"
CHANNEL = "graph_quantize[0].weight.granularity=CHANNEL"
GREEDY = "graph_quantize[0].automatic_mixed_precision=GREEDY"
FFN, GPTQ = "steps=[ffn_quantize]", "steps=[advanced_quantize]"


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    folder = make_experiment(tmp_path_factory.mktemp("digest"))
    return lambda assignments: settings_digest(load_experiment(folder, assignments))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([], ["batch_size=1", "target=onnxruntime", "profile[0].timeout=60"]),
        ([], ["steps=[graph_optimize, graph_quantize: {}]"]),
        ([], [CHANNEL, "graph_quantize[0].instruction_set=avx2", "graph_quantize[0].techniques.smoothing=true"]),
        ([], ["model=../tiny/../../model.onnx"]),
        ([HANDLERS.format("FuseQKV", "RemoveDropout")], [HANDLERS.format("RemoveDropout", "FuseQKV")]),
        ([FFN], [FFN, "ffn_quantize[0].precision=int8"]),
        ([GPTQ], [GPTQ, "advanced_quantize[0].scheme=W4-A16", "advanced_quantize[0].weight.group_size=32"]),
    ],
)
def test_files_that_mean_the_same_have_one_digest(digest, first, second):
    assert digest(first) == digest(second)


def test_each_other_meaning_has_a_digest_of_its_own(digest):
    meanings = [
        [],
        ["batch_size=2"],
        ["gpu_device=auto"],
        ["model.shapes.x=[1, 64]"],
        ["model.preprocess.scale=2"],
        ["evaluation.label_map={a: 0}"],
        ["calibration=null"],
        ["graph_optimize[0].pattern_handlers=[]"],
        ["graph_quantize[0].weight.granularity=TENSOR"],
        ["graph_quantize[0].instruction_set=VNNI"],
        ["graph_quantize[0].techniques.smoothing=false"],
        ["graph_quantize[0].parameters.calibration.num_samples=3"],
        ["graph_quantize[0].components.decoder.scheme=FLOAT"],
        ["graph_quantize[0].components.decoder.portable=true"],
        [GREEDY],
        [GREEDY, "graph_quantize[0].automatic_mixed_precision.metric=kld"],
        [RULES + "{'.*': null, hidden: {}}"],
        [RULES + "{hidden: {}, '.*': null}"],
        [INT4_RULE],
        [INT4_RULE, CHANNEL],  # the rule inherits it
        ["profile[1].num_executions=3"],
        ["evaluate[0].require.SNR=15"],
        [FFN],
        [FFN, "ffn_quantize[0].precision=bf16"],
        [GPTQ],
        [GPTQ, "advanced_quantize[0].parameters.sweeps=0"],
        [GPTQ, "advanced_quantize[0].algorithm=SMOOTHQUANT"],
        [GPTQ, "advanced_quantize[0].algorithm=SMOOTHQUANT", "advanced_quantize[0].scheme=null"],
    ]
    assert len(set(map(digest, meanings))) == len(meanings)


def test_the_digest_never_changes_since_reports_hold_it(tmp_path):
    folder = make_experiment(tmp_path)
    write_detail(folder)
    assert settings_digest(load_experiment(folder, [INT4_RULE])) == (
        "b8ed8197b9adc55367dfb1a759d154f788636ccc5f31e8d12690f27111a60d1a"
    )


def test_the_files_that_a_step_names_are_inputs_too(tmp_path):
    run = "steps:\n  - mixed_precision_search: {hardware: h100, engine: torch, eval_metric: kld, eval_data: text.txt}\n"
    (text := make_experiment(tmp_path, run) / "text.txt").write_text("Some text.")
    inputs = step_inputs(load_experiment(text.parent))
    assert {role: source.path for role, source in inputs.items()} == {"mixed_precision_search[0].eval_data": text}
