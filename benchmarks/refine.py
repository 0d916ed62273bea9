"""The weight bytes that `--refine` saves against the best whole-partition mix, at three perplexity budgets.

The three searches share one folder of saved evaluations, so the baseline, the sensitivity pass and any mix that two
of them try are computed once. A run that is stopped goes on where it was; after a change to np, delete
`refine` in the work folder.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

from benchmarks import harness
from np_cli.data.descriptions import DataSource
from np_cli.models.source import ModelSource, locate_model
from np_cli.search.discovery import read_layout
from np_cli.search.hardware import HARDWARE
from np_cli.search.pipeline import SearchContext, search
from np_cli.search.results import MixTrial, SearchStage
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.samples import Text, Texts
from np_cli.search.settings import TORCH, SearchSettings, TextMetric

SHAPING = ("model", "hardware", "windows", "calibration_windows", "length", "device")  # what is saved depends on them
COLUMNS = (
    "Budget",
    "Best whole partitions",
    "Saved",
    "Drop",
    "Refined: groups by mode",
    "Saved",
    "Drop on unseen text",
    "Evaluations: partitions + refine + confirm",
)


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--hardware", default="mi355", choices=list(HARDWARE))
    options.add_argument("--budgets", type=float, nargs="+", default=[0.02, 0.05, 0.1])
    options.add_argument("--windows", type=int, default=16, help="to choose on; as many again confirm")
    options.add_argument("--calibration-windows", type=int, default=8)
    options.add_argument("--length", type=int, default=256)
    options.add_argument("--device", default="cpu")
    arguments = options.parse_args()
    setting = [str(getattr(arguments, key)) for key in SHAPING]
    work = arguments.work / "refine" / re.sub(r"\W+", "-", " ".join(setting))
    work.mkdir(parents=True, exist_ok=True)
    rows = [row(arguments, budget, work) for budget in arguments.budgets]
    harness.print_machine()
    harness.print_table(COLUMNS, rows)


def row(arguments: argparse.Namespace, budget: float, work: Path) -> list[str]:
    checkpoint, gpu = locate_model(ModelSource(arguments.model), trust_code=False).folder, HARDWARE[arguments.hardware]
    settings = SearchSettings(
        RooflineSettings(gpu, gpu.modes),
        TORCH,
        TextMetric.PPL,
        limit=arguments.windows,
        sequence_length=arguments.length,
        calibration_windows=arguments.calibration_windows,
        max_drop=budget,
        refine=True,
    )
    texts = Texts(*(Text(DataSource(arguments.data / "wikitext2" / name)) for name in ("test.txt", "calibration.txt")))
    result = search(checkpoint, settings, texts, SearchContext(work, (arguments.device,)))
    for trial in result.trials:
        print(f"{budget:.0%} {trial.stage} {trial.estimate.mix.label}: {drop(trial)}", file=sys.stderr)

    def share(trial: MixTrial | None) -> float:
        return 100 * (1 - trial.estimate.weight_bytes / result.native.weight_bytes) if trial else 0

    def saved(trial: MixTrial) -> str:
        return f"{share(trial):.1f}%"

    cells = [f"{budget:.0%}"]
    passed = [trial for trial in result.trials if trial.stage is SearchStage.PARTITIONS and trial.verdict.passed]
    whole = max(passed, key=lambda trial: trial.estimate.decode_tokens_per_second, default=None)
    cells += [whole.estimate.mix.label, saved(whole), drop(whole)] if whole else ["none passes", "0%", ""]
    if best := result.best:
        counts = Counter(map(best.estimate.mix.mode_of, read_layout(checkpoint).groups))
        cells += [", ".join(f"{count} {mode}" for mode, count in counts.most_common()), saved(best), drop(best)]
    else:
        cells += ["none is confirmed", "0%", ""]
    subject = f"{arguments.model.rpartition('/')[2]}, {gpu.name}, within {budget:.0%} of perplexity"
    figures = {"np": share(best), "peer": share(whole), "peer_name": "whole partitions"}
    harness.record(
        "refine", [harness.Comparison(subject, "Weight bytes saved, %", **figures, better="higher", ratio=False)]
    )
    return [*cells, " + ".join(str(sum(trial.stage is stage for trial in result.trials)) for stage in SearchStage)]


def drop(trial: MixTrial) -> str:
    low, high = trial.verdict.drop_interval
    return f"{trial.verdict.drop:.1%} ({low:.1%} to {high:.1%})"


if __name__ == "__main__":
    main()
