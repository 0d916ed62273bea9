"""A Hugging Face tokenizer as a GGUF file's metadata.

llama.cpp has two algorithms that np writes for, byte-level BPE and SentencePiece's, and it knows each way of splitting
text by a name. The name is found from what tokenizer.json does, so a fine-tune with added tokens needs nothing more.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from np_cli.data.tokens import TextTokenizer
from np_cli.errors import InputError
from np_cli.targets.llamacpp.architectures import ANOTHER_TARGET

END_TOKENS = 3  # that a file can name: of the text, of a turn and of a message
_SPACE = "▁"
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NAMES_BY_PATTERN = {
    "|".join(parts): name
    for name, *parts in (
        ("qwen2", _SUFFIXES, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*", _SPACES),
        ("dbrx", _SUFFIXES, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _SPACES),
        ("tekken", *_CASED, r"\p{N}", _SIGNS + r"[\r\n/]*", _SPACES),
        ("gpt-4o", *(f"{each}{_SUFFIXES}?" for each in _CASED), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*", _SPACES),
    )
}
_NEVER_MERGED = -1e9  # the score of a token that no merge makes
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # which llama.cpp requires of a model that has its name


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: TextTokenizer
    rules: Mapping[str, Any]  # tokenizer.json
    size: int  # the embedding's rows
    pre_tokenizer: str | None  # llama.cpp's name for it; None is SentencePiece

    @classmethod
    def read(cls, tokenizer: TextTokenizer, size: int) -> "Vocabulary":
        rules = tokenizer.rules()
        vocabulary = cls(tokenizer, rules, size, _pre_tokenizer(rules))
        if len(tokenizer.prefix) > 1:
            raise InputError("The tokenizer starts a text with several tokens, and llama.cpp with one.", ANOTHER_TARGET)
        return vocabulary

    def add_to(self, file: GGUFWriter) -> None:
        tokenizer, model = self.tokenizer, self.rules["model"]
        merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        tokens, types = self._tokens(ranks)
        file.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        file.add_tokenizer_pre(self.pre_tokenizer or "default")
        file.add_token_list(tokens)
        file.add_token_types(types)
        if self.pre_tokenizer:
            # llama.cpp needs a list, which cannot be empty. A byte-level token holds no control character.
            file.add_token_merges([" ".join(pair) for pair in merges] or ["\x01 \x01"])
        else:
            file.add_token_scores([float(-ranks.get(token, -_NEVER_MERGED)) for token in tokens])
            file.add_add_space_prefix(_adds_space(self.rules))
        file.add_bos_token_id(next(iter(tokenizer.prefix), tokenizer.start_id))
        file.add_add_bos_token(bool(tokenizer.prefix))
        marked, plain = tokenizer.encode("a"), tokenizer.encode("a", special_tokens=False)
        file.add_add_eos_token(len(marked) > len(tokenizer.prefix) + len(plain))
        adders = (file.add_eos_token_id, file.add_eot_token_id, file.add_eom_token_id)
        for add, token in zip(adders, self.end_ids or [tokenizer.start_id], strict=False):
            add(token)
        if model.get("unk_token") in model["vocab"]:
            file.add_unk_token_id(model["vocab"][model["unk_token"]])
        if tokenizer.template:
            file.add_chat_template(tokenizer.template.source)
        if any(each["rstrip"] for each in self.rules["added_tokens"]) and _PHI3_TOKENS.issubset(tokens):
            file.add_name("phi3")  # by which llama.cpp knows to drop the spaces after special tokens

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end an answer, the second being the one that the chat template ends a turn with."""
        ends, template = list(self.tokenizer.end_ids), self.tokenizer.template
        if template and (after := template.after_answer()):
            special = {each["id"] for each in self.rules["added_tokens"] if each["special"]}
            ends[1:1] = [
                each for each in self.tokenizer.encode(after.strip(), special_tokens=False)[:1] if each in special
            ]
        return [each for each in dict.fromkeys(ends) if 0 <= each < self.size]

    def _tokens(self, ranks: Mapping[str, int]) -> tuple[list[str], list[int]]:
        """A token past the embedding's end, as Gemma's for images, is left out."""
        found = {number: (f"[PAD{number}]", TokenType.UNUSED) for number in range(self.size)}
        for token, number in self.rules["model"]["vocab"].items():
            is_byte = not self.pre_tokenizer and re.fullmatch("<0x[0-9A-F]{2}>", token)
            found[number] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        for added in self.rules["added_tokens"]:
            token = added["content"]
            if self.pre_tokenizer or not (_SPACE in token and token in ranks):  # else merging spaces makes it
                found[added["id"]] = token, TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        return [found[at][0] for at in range(self.size)], [int(found[at][1]) for at in range(self.size)]


def _pre_tokenizer(rules: Mapping[str, Any]) -> str | None:
    model, splits, normalizers = rules["model"], list(_steps(rules["pre_tokenizer"])), list(_steps(rules["normalizer"]))
    if model["type"] == "BPE" and model.get("byte_fallback"):
        if all(map(_marks_spaces, splits + normalizers)) and splits + normalizers:
            return None
    elif model["type"] == "BPE" and all(each["type"] == "NFC" for each in normalizers):
        match splits:
            case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
                return "gpt-2"
            case [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
            ]:
                return "smollm"
            case [
                {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour, "invert": inverts},
                {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
            ] if pattern in _NAMES_BY_PATTERN and (behaviour == "Isolated" or (behaviour == "Removed" and inverts)):
                name = _NAMES_BY_PATTERN[pattern]
                return "llama-bpe" if name == "dbrx" and model.get("ignore_merges") else name
    steps = ", ".join(_described(each) for each in normalizers + splits) or "none"
    problem = f"np knows no tokenizer of llama.cpp's that equals this {model['type']} one, whose steps are: {steps}."
    raise InputError(problem, ANOTHER_TARGET)


def _described(step: Mapping[str, Any]) -> str:
    return f"{step['type']} {json.dumps(step['pattern'], ensure_ascii=False)}" if "pattern" in step else step["type"]


def _marks_spaces(step: Mapping[str, Any]) -> bool:
    """Whether all that a step does is to write spaces as SentencePiece does."""
    match step:
        case {"type": "Metaspace", "split": False}:
            return True
        case {"type": "Prepend", "prepend": mark} | {"type": "Replace", "pattern": {"String": " "}, "content": mark}:
            return mark == _SPACE
        case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's, which comes when no space is left
            return True
    return False


def _adds_space(rules: Mapping[str, Any]) -> bool:
    steps = [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    return any(each["type"] == "Prepend" or each.get("prepend_scheme") in ("first", "always") for each in steps)


def _steps(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step
