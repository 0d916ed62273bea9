"""Right answers that are not one class: a question's answers, a transcript, a class map, or relevant documents."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Answers:
    texts: tuple[str, ...]  # any of them is right; none if the context does not answer the question
    context: str
    spans: np.ndarray  # [tokens, 2]: the characters of the context that each token covers, or -1 outside it
    may_be_none: bool  # the data set has questions with no answer, as SQuAD 2 does


@dataclass(frozen=True)
class Transcript:
    text: str


@dataclass(frozen=True)
class ClassMap:
    classes: np.ndarray  # [height, width] of the image as saved; a negative pixel is not scored


@dataclass(frozen=True)
class Query:
    id: str
    relevance: Mapping[str, float]  # of each relevant document, by its id


@dataclass(frozen=True)
class Document:
    id: str


Reference = Answers | Transcript | ClassMap | Query | Document
