"""How closely one model's generated texts follow another's, and the transcripts."""

from collections.abc import Sequence

from np_cli.data.references import Reference, Transcript
from np_cli.data.tokens import TextTokenizer
from np_cli.measure.metrics import Metric, MetricResult
from np_cli.measure.task_scores import WordErrorRate, word_edits

_SHOWN_CHARACTERS = 120


class TextAgreement:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._texts = self._equal = self._words = self._edits = 0
        self._example: str | None = None
        self._errors = WordErrorRate()

    def update(
        self, source_tokens: Sequence[int], target_tokens: Sequence[int], reference: Reference | None = None
    ) -> None:
        source, target = (self._tokenizer.decode(each).strip() for each in (source_tokens, target_tokens))
        if isinstance(reference, Transcript):
            self._errors.add_texts(source, target, reference.text)
        self._texts += 1
        self._equal += source == target
        self._words += len(source.split())
        self._edits += word_edits(source.split(), target.split())
        if source != target and self._example is None:
            self._example = f"{source[:_SHOWN_CHARACTERS]!r} became {target[:_SHOWN_CHARACTERS]!r}"

    def result(self, metric: Metric) -> MetricResult:
        if metric is Metric.WER:
            return self._errors.result()
        if metric is Metric.TEXT_AGREEMENT:
            note = self._example and f"For example, {self._example}."
            return MetricResult(metric, self._equal / self._texts, self._texts, note=note)
        return MetricResult(metric, max(0.0, 1 - self._edits / max(self._words, 1)), self._texts)
