"""Whether a source model's score against labels says anything, or the labels are matched to the wrong classes.

The test uses the balanced accuracy of the top class, whatever the metric. Guessing cannot raise it by favouring a
common class, and no metric of the same predictions is meaningful where it is at chance.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from np_cli.errors import first_names

Confusions = Counter[tuple[int, int]]
"""How often each pair of a labelled class and a predicted class occurred."""

_Predictions = Mapping[int, Counter[int]]  # by labelled class

_CRITICAL_G = 6.63  # chi-squared with one degree of freedom, at 1%
_GOOD_ACCURACY = 0.8  # samples too few to rule this out raise no alarm
_NEAR = 0.1  # of the way from chance to a perfect score
_SHOWN = 12


def near_chance(
    confusions: Confusions, class_count: int, label_mapping: Mapping[str, int], class_names: Sequence[str]
) -> str | None:
    """A message that shows the label mapping, or None if the score can be trusted."""
    predictions: dict[int, Counter[int]] = defaultdict(Counter)
    for (label, predicted), count in sorted(confusions.items()):
        predictions[label][predicted] = count
    if not predictions:
        return None
    score = fmean(row[label] / row.total() for label, row in predictions.items())
    chance, moves = _chance(predictions, class_count), _consistent_swaps(predictions)
    if _is_near(score, chance, predictions):
        finding = f"its balanced accuracy is {score:.1%}, and guessing gives {chance:.1%}"
        problem = f"The source model scores near or below chance: {finding}."
    elif moves and set(moves) == set(moves.values()):
        problem = f"The source model scores below chance on {len(moves)} classes, which it takes for one another."
    else:
        return None

    mapping = dict(sorted(label_mapping.items(), key=lambda pair: pair[1]))
    mapping = mapping or {str(label): label for label in predictions}
    if moves and label_mapping:
        fitting = json.dumps({name: moves.get(number, number) for name, number in mapping.items()}, ensure_ascii=False)
        fix = f"If the labels mean what the model predicts for them, give the data set this:\n    label_map: {fitting}"
    else:
        fix = "Check that the labels mean these classes (`label_map`), and that the preprocessing is the model's own."
    return f"{problem} The labels were read as: {_shown(mapping, class_names)}.\n  Fix: {fix}"


def _chance(predictions: _Predictions, class_count: int) -> float:
    """The balanced accuracy of guessing: evenly among all classes, or with the model's own frequencies."""
    even = 1 / max(class_count, len(predictions), 2)
    if len(predictions) == 1:  # here a perfect model also gives one answer throughout
        return even
    among_labels = fmean(
        sum(count for predicted, count in row.items() if predicted in predictions) / row.total()
        for row in predictions.values()
    )
    return max(even, among_labels / len(predictions))


def _is_near(score: float, chance: float, predictions: _Predictions) -> bool:
    # Kish's effective sample size: a rare class weighs as much as a common one, and is known less well.
    samples = len(predictions) ** 2 / sum(1 / row.total() for row in predictions.values())
    margin = min(_NEAR * (1 - chance), chance)
    beats_chance = score > chance + margin and _differs(score, chance, samples)
    may_be_good = score >= _GOOD_ACCURACY or not _differs(score, _GOOD_ACCURACY, samples)
    return score == 0 or not (beats_chance or may_be_good)


def _differs(share: float, expected: float, samples: float) -> bool:
    """The G-test of an observed share against an expected one."""
    pairs = ((share, expected), (1 - share, 1 - expected))
    return 2 * samples * sum(seen * math.log(seen / wanted) for seen, wanted in pairs if seen > 0) > _CRITICAL_G


def _consistent_swaps(predictions: _Predictions) -> dict[int, int]:
    """For each label that the model consistently predicts as another class, that class. Empty if two would merge."""
    moves = {}
    for label, row in predictions.items():
        [(predicted, count)] = row.most_common(1)
        if predicted not in (label, -1) and count > max(row.total() / 2, 1):
            moves[label] = predicted
    if not moves or len(predictions) < 2 or len({moves.get(each, each) for each in predictions}) < len(predictions):
        return {}
    samples = sum(predictions[label].total() for label in moves)
    explained = sum(predictions[label][predicted] for label, predicted in moves.items())
    return moves if _differs(explained / samples, 0.5, samples) else {}


def _shown(mapping: Mapping[str, int], class_names: Sequence[str]) -> str:
    def entry(label: str, number: int) -> str:
        return f"'{label}' as class {number}" + (f" ({class_names[number]})" if number < len(class_names) else "")

    return first_names([entry(*pair) for pair in mapping.items()], _SHOWN)
