"""Ollama's Modelfile. Its template is in Go's language, so np derives it from what the model's own template renders."""

import json
import re
from collections.abc import Sequence

from np_cli.data.chat import ChatTemplate
from np_cli.errors import InputError
from np_cli.targets.llamacpp.target import MODEL_FILE
from np_cli.targets.llamacpp.vocabulary import Vocabulary

FILE = "Modelfile"
NO_TEMPLATE = (
    "The chat template does more than put fixed text around each message, so the Modelfile has no TEMPLATE, and "
    "Ollama will choose one of its own. llama.cpp reads the model's own from the GGUF file."
)
_MARK = "\ue000{}\ue001"  # stands for a message
_TODAY = _MARK.format("today")


def modelfile(vocabulary: Vocabulary) -> tuple[str, list[str]]:
    """The file's text, and any warning."""
    tokenizer = vocabulary.tokenizer
    start = tokenizer.decode(tokenizer.prefix, special_tokens=True)  # which the runtime adds itself
    template = _go_template(tokenizer.template, start) if tokenizer.template else "{{ .Prompt }}"
    stops = (tokenizer.decode([each], special_tokens=True) for each in vocabulary.end_ids)
    lines = [f"FROM ./{MODEL_FILE}", *([f'TEMPLATE """{template}"""'] if template else [])]
    lines += [f'PARAMETER stop "{each}"' for each in stops if each and each.isprintable() and '"' not in each]
    return "".join(f"{line}\n" for line in lines), [] if template else [NO_TEMPLATE]


def _go_template(template: ChatTemplate, start: str) -> str | None:
    short, long = (_around(template, ["user", *["assistant", "user"] * turns]) for turns in (0, 2))
    if short is None or long is None or long != [short[0], *long[1:3] * 2, short[1]]:
        return None
    opening, ending, after_user, after_answer = *short, *long[1:3]
    with_system = _around(template, ["system", "user", "assistant", "user"])
    if _around(template, ["system", "user"]) is None:  # as Gemma 2 has no system message
        with_system = [opening, "\n\n"]
    elif with_system is None or with_system[2:] != [after_user, after_answer, ending]:
        return None
    before_system, after_system = with_system[:2]
    return (
        f"{{{{ if .System }}}}{_text(before_system.removeprefix(start))}{{{{ .System }}}}{_text(after_system)}"
        f"{{{{ else }}}}{_text(opening.removeprefix(start))}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_text(ending)}{{{{ else }}}}{_text(after_user)}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_text(after_answer)}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )


def _around(template: ChatTemplate, roles: Sequence[str]) -> list[str] | None:
    """The texts before, between and after such messages. None unless each message comes once, in its place."""
    messages = [{"role": role, "content": _MARK.format(at)} for at, role in enumerate(roles)]
    try:
        text = template.render(messages, strftime_now=lambda form: _TODAY)
    except InputError:
        return None
    parts = re.split(_MARK.format(r"(\d+)"), text)
    return parts[::2] if parts[1::2] == list(map(str, range(len(roles)))) else None


def _text(text: str) -> str:
    """As a quoted string, so that nothing in it is read as a template's action or as the end of the line."""
    parts = (f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" if part else "" for part in text.split(_TODAY))
    return "{{ currentDate }}".join(parts)
