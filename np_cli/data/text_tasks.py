"""What extractive question answering and masked language modelling make of a tokenized text."""

import ast
import zlib
from contextlib import suppress

import numpy as np
from tokenizers import Encoding

from np_cli.data.references import Answers
from np_cli.data.samples import IGNORED_LABEL

_MASKED_SHARE = 0.15  # as BERT was trained


def answer_texts(cell: object) -> tuple[str, ...]:
    """From SQuAD's `{"text": [...]}`, a list, or one text; also as pandas writes those into a CSV cell."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            cell = ast.literal_eval(cell.strip())
    if isinstance(cell, dict):
        return answer_texts(cell.get("text"))
    if isinstance(cell, list):
        return tuple(text for each in cell for text in (answer_texts(each) if isinstance(each, dict) else [str(each)]))
    return () if cell is None or not str(cell).strip() else (str(cell),)


def answers(cell: object, context: str, encoding: Encoding, may_be_none: bool) -> Answers:
    in_context = np.array([sequence == 1 for sequence in encoding.sequence_ids])
    return Answers(answer_texts(cell), context, np.where(in_context[:, None], encoding.offsets, -1), may_be_none)


def masked(encoding: Encoding, mask_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids with some tokens masked, and those tokens as labels. A text always gets the same masks, and one that has
    masks of its own gets no more."""
    ids = np.array(encoding.ids, np.int64)
    labels, words = np.full(len(ids), IGNORED_LABEL), np.flatnonzero(np.logical_not(encoding.special_tokens_mask))
    if words.size and mask_id not in ids:
        generator = np.random.default_rng(zlib.crc32(ids.tobytes()))
        chosen = generator.choice(words, max(1, round(_MASKED_SHARE * words.size)), replace=False)
        labels[chosen], ids[chosen] = ids[chosen], mask_id
    return ids, labels
