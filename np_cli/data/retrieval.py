"""Queries, documents and their relevance in BEIR's layout. Each query and each document is a sample."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from np_cli.data.reader import Sample
from np_cli.data.references import Document, Query
from np_cli.data.rows import open_rows, rows_at
from np_cli.data.tables import find_column
from np_cli.data.texts import Encoder
from np_cli.errors import InputError, first_names

_RELEVANCE_COLUMNS = ("query-id", "corpus-id", "score")


class RetrievalReader:
    """The queries come first. With a relevance file, only those that have a relevant document count."""

    def __init__(self, files: Sequence[Path], encoder: Encoder) -> None:
        corpus, queries, *judged = files
        self._encoder, self._documents = encoder, open_rows(corpus, ())[1]
        ids = [_id(values, where) for where, values in self._documents()]
        places, self._document_count = {id: at for at, id in enumerate(ids)}, len(ids)
        relevance = _read_relevance(judged[0]) if judged else {}
        missing = sorted({id for each in relevance.values() for id in each} - places.keys())
        self.warnings = (
            [f"{corpus}: These relevant documents are not in it: {first_names(missing)}."] if missing else []
        )
        self._queries = [
            (where, _text(values, where), Query(id, relevance.get(id, {})))
            for where, values in open_rows(queries, ())[1]()
            if (id := _id(values, where)) in relevance or not judged
        ]
        if not self._queries:
            problem = f"None of its query ids is in {queries.name}."
            raise InputError(problem, "Give the relevance file that belongs to these queries.", str(judged[0]))
        first_document = len(self._queries)
        self.groups = [
            (at, *(first_document + places[id] for id in query.relevance if id in places))
            for at, (_, _, query) in enumerate(self._queries)
        ]

    def __len__(self) -> int:
        return len(self._queries) + self._document_count

    def read(self, indices: Sequence[int]) -> Iterator[Sample]:
        count = len(self._queries)
        for where, text, query in (self._queries[index] for index in indices if index < count):
            yield self._sample(where, text, query)
        for where, values in rows_at(self._documents(), [index - count for index in indices if index >= count]):
            yield self._sample(where, _text(values, where), Document(_id(values, where)))

    def _sample(self, where: str, text: str, reference: Query | Document) -> Sample:
        return replace(self._encoder.sample(self._encoder.encode(text), where), reference=reference)


def _id(values: dict[str, object], where: str) -> str:
    if (id := values.get("_id", values.get("id"))) is None:
        raise InputError("The row has no `_id`.", 'Write each as {"_id": "d1", "text": "..."}.', where)
    return str(id)


def _text(values: dict[str, object], where: str) -> str:
    """The title and the text, as BEIR joins them. Published corpora have a few empty documents."""
    if "text" not in values:
        raise InputError("The row has no `text`.", 'Write each as {"_id": "d1", "text": "..."}.', where)
    return " ".join(str(values[key]) for key in ("title", "text") if values.get(key)).strip()


def _read_relevance(path: Path) -> dict[str, dict[str, float]]:
    names, rows = open_rows(path, _RELEVANCE_COLUMNS)
    columns = [find_column(str(path), names, None, (name, name.replace("-", "_"))) for name in _RELEVANCE_COLUMNS]
    fix = f"Start the file with the columns {', '.join(_RELEVANCE_COLUMNS)}, and give each score as a number."
    relevance: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for where, values in rows():
        try:
            query, document, score = (str(values[name or ""]).strip() for name in columns)
            if not math.isfinite(float(score)):
                raise ValueError(score)
            if float(score) > 0:
                relevance[query][document] = float(score)
        except (KeyError, ValueError) as error:
            raise InputError("The row is not a query's id, a document's id and a score.", fix, where) from error
    return dict(relevance)
