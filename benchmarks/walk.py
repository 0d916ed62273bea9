"""How few evaluations each walk needs, and how near it comes to the exhaustive search, on simulated accuracy.

The candidates and their speeds are the Roofline's, for Qwen3.5-397B-A17B on eight MI355X. Each seed draws a model's
sensitivities, and each candidate answers GSM8K's 1,319 questions by chance. The verdicts are np's own.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from benchmarks import harness
from np_cli.measure.scores import Scores
from np_cli.search.discovery import read_layout
from np_cli.search.hardware import HARDWARE
from np_cli.search.mix import Mix
from np_cli.search.modes import Mode
from np_cli.search.roofline.candidates import list_candidates
from np_cli.search.roofline.scorer import Estimate, Roofline
from np_cli.search.roofline.settings import RooflineSettings
from np_cli.search.settings import ADAPTIVE_EVALUATIONS
from np_cli.search.verdicts import DropBudget, MixVerdict, is_hopeless, judge, looks
from np_cli.search.walk import AdaptiveOrder, Order, find_anchor, next_adjacent, walk
from np_cli.targets.vllm.kernels import KERNELS

BUDGET, QUESTIONS, ACCURACY = DropBudget(0.02), 1319, 0.94
# A mode's harm, beside that of mxfp4. Each seed varies these by a factor of about 2, so their order may change.
HARM = {Mode.PTPC_FP8: 0.02, Mode.FP8: 0.04, Mode.MXFP6_E2M3: 0.05, Mode.MXFP4_FP8: 0.6, Mode.MXFP4: 1.0}


def simulate(candidates: Sequence[Estimate], seed: int) -> Callable[[int], MixVerdict]:
    """With mxfp4 everywhere, the model loses from 2% to 40%. Harms add up only roughly, and answers flip both ways."""
    random = np.random.default_rng(seed)
    partitions = list(candidates[0].mix.modes)
    shares = dict(zip(partitions, random.dirichlet([0.7] * len(partitions)), strict=True))
    harms = {(part, mode): shares[part] * HARM[mode] * random.lognormal(0, 0.7) for part in partitions for mode in HARM}
    worst, power = np.exp(random.uniform(*np.log([0.02, 0.4]))), random.uniform(0.8, 1.3)
    whole, right = sum(harms[part, Mode.MXFP4] for part in partitions), random.random(QUESTIONS) < ACCURACY

    @cache
    def verdict(index: int) -> MixVerdict:
        own = np.random.default_rng([seed, index])
        harm = sum(harms.get(pair, 0) for pair in candidates[index].mix.modes.items()) / whole
        drop = min(worst * harm**power * own.lognormal(0, 0.15), 0.9)
        churn, chance = min(0.002 + 0.05 * drop**0.5, 0.02), own.random(QUESTIONS)
        answers = np.where(right, chance > drop + churn, chance < churn * ACCURACY / (1 - ACCURACY))
        for count in looks(QUESTIONS, 32):
            if is_hopeless(found := judge(_scores(right), _scores(answers[:count]), BUDGET), BUDGET):
                break
        return found

    return verdict


def _scores(answers: np.ndarray) -> Scores:
    return Scores("exact_match", tuple(answers.astype(float).tolist()), (1,) * len(answers), higher_is_better=True)


def outcome(order: Order, verdict: Callable[[int], MixVerdict]) -> tuple[int | None, int]:
    """The winner, and how many candidates were evaluated. There are no more questions to settle a verdict with."""
    tried: list[int] = []
    return walk(order, lambda index: tried.append(index) or verdict(index), verdict), len(tried)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options, gpu = parser.parse_args(), HARDWARE["mi355"]
    layout = read_layout(options.data / "configs" / "Qwen3.5-397B-A17B")
    roofline = Roofline(layout, settings := RooflineSettings(gpu, gpu.default_modes, KERNELS, 8))
    mixes, native = list_candidates(layout, settings)[0], roofline.estimate(Mix({}))
    candidates = roofline.rank(mix for mix in mixes if mix.used_modes)
    anchor = find_anchor(candidates, roofline, gpu.default_modes)
    orders = {
        "adaptive": AdaptiveOrder(candidates, native, anchor, BUDGET.max_drop, QUESTIONS, ADAPTIVE_EVALUATIONS),
        "adjacent": lambda passed, _: next_adjacent(passed, len(candidates), anchor),
    }
    found: dict[str, list[tuple[float, int]]] = {name: [] for name in orders}
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        verdict = simulate(candidates, seed)
        exhaustive = next((index for index in range(len(candidates)) if verdict(index).is_certain_pass), None)
        for name, order in orders.items():
            best, count = outcome(order, verdict)
            own, ideal = (native if each is None else candidates[each] for each in (best, exhaustive))
            found[name].append((1 - own.decode_tokens_per_second / ideal.decode_tokens_per_second, count))
    print(f"{len(mixes):,} candidates, of which the anchor has rank {anchor + 1}; {options.seeds} seeds")
    columns = ("Walk", "Evaluations: median", "Most", "Slower than the exhaustive winner: median", "9 in 10", "Worst")
    harness.print_table(columns, [_row(name, *zip(*each, strict=True)) for name, each in found.items()])


def _row(name: str, losses: Sequence[float], counts: Sequence[int]) -> list[str]:
    shares = (statistics.median(losses), np.quantile(losses, 0.9), max(losses))
    return [name, f"{statistics.median(counts):g}", str(max(counts)), *(f"{each:.1%}" for each in shares)]


if __name__ == "__main__":
    main()
