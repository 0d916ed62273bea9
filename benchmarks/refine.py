"""The weight bytes that the search saves within a perplexity budget, with weights rounded by GPTQ and to nearest.

Both searches refine, and so confirm their winners on held-back text. A run that is stopped goes on where it was; after
a change to np, delete `refine` in the work folder.
"""

import argparse
import re
import sys
from collections import Counter

from benchmarks import harness
from np_cli.data.descriptions import DataSource
from np_cli.models.source import ModelSource, locate_model
from np_cli.quantize.llm.settings import Algorithm
from np_cli.search.hardware import HARDWARE
from np_cli.search.modes import Mode
from np_cli.search.pipeline import SearchContext, search
from np_cli.search.results import MixTrial, SearchResult, SearchStage
from np_cli.search.roofline.candidates import allowed_modes
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.samples import Text, Texts
from np_cli.search.settings import TORCH, SearchSettings, TextMetric
from np_cli.targets.vllm.kernels import KERNELS

SHAPING = ("model", "hardware", "modes", "windows", "calibration_windows", "length", "device")  # what is saved
COLUMNS = ("Weights", "Best whole partitions", "Saved", "Refined: groups by mode", "Saved", "Drop on held-back text")
LOAD = {"batch": 4, "isl": 512, "osl": 128}  # so light that the weights decide the speed


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hardware", default="h100", choices=list(HARDWARE))
    parser.add_argument("--modes", type=Mode, nargs="+", default=[Mode.PTPC_FP8, Mode.INT4])
    parser.add_argument("--budget", type=float, default=0.05)
    parser.add_argument("--windows", type=int, default=16, help="to choose on; at least as many again confirm")
    parser.add_argument("--calibration-windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    calibrated, nearest = results = [searched(options, each) for each in (Algorithm.GPTQ, Algorithm.RTN)]
    harness.print_machine()
    harness.print_table(COLUMNS, list(map(row, results)))
    subject = f"{options.model.rpartition('/')[2]}, {options.hardware}, within {options.budget:.0%} of perplexity"
    peers = {
        "rounding to nearest": saved(nearest, nearest.best),
        "GPTQ without refining": saved(calibrated, whole(calibrated)),
    }
    own = subject, "Weight bytes saved, %", saved(calibrated, calibrated.best)
    harness.record(
        "refine", [harness.Comparison(*own, peer, name, "higher", ratio=False) for name, peer in peers.items()]
    )


def searched(options: argparse.Namespace, algorithm: Algorithm) -> SearchResult:
    shaping = re.sub(r"\W+", "-", " ".join(str(getattr(options, key)) for key in SHAPING))
    (work := options.work / "refine" / shaping / algorithm).mkdir(parents=True, exist_ok=True)
    checkpoint, gpu = locate_model(ModelSource(options.model), trust_code=False).folder, HARDWARE[options.hardware]
    settings = SearchSettings(
        RooflineSettings(gpu, allowed_modes(gpu, options.modes), KERNELS, **LOAD),
        TORCH,
        TextMetric.PPL,
        limit=options.windows,
        sequence_length=options.length,
        calibration_windows=options.calibration_windows,
        max_drop=options.budget,
        refine=True,
        algorithm=algorithm,
    )
    texts = Texts(*(Text(DataSource(options.data / "wikitext2" / name)) for name in ("test.txt", "calibration.txt")))
    result = search(checkpoint, settings, texts, SearchContext(work, (options.device,)))
    for trial in result.trials:
        print(f"{algorithm} {trial.stage} {trial.estimate.mix.label}: {drop(trial)}", file=sys.stderr)
    return result


def whole(result: SearchResult) -> MixTrial | None:
    passed = (trial for trial in result.trials if trial.stage is SearchStage.PARTITIONS and trial.verdict.passed)
    return max(passed, key=lambda trial: trial.estimate.decode_tokens_per_second, default=None)


def saved(result: SearchResult, trial: MixTrial | None) -> float:
    return 100 * (1 - trial.estimate.weight_bytes / result.native.weight_bytes) if trial else 0


def row(result: SearchResult) -> list[str]:
    plain, best = whole(result), result.best
    cells = [result.algorithm, plain.estimate.mix.label if plain else "none passes", f"{saved(result, plain):.1f}%"]
    if not best:
        return [*cells, "none is confirmed", "0%", ""]
    counts = Counter(map(best.estimate.mix.mode_of, result.weights.source.layout.groups)).most_common()
    return [*cells, ", ".join(f"{count} {mode}" for mode, count in counts), f"{saved(result, best):.1f}%", drop(best)]


def drop(trial: MixTrial) -> str:
    low, high = trial.verdict.drop_interval
    return f"{trial.verdict.drop:.1%} ({low:.1%} to {high:.1%}, {trial.verdict.samples} windows)"


if __name__ == "__main__":
    main()
