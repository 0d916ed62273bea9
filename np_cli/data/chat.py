"""A language model's chat template, rendered in a sandbox."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from np_cli.errors import InputError, did_you_mean


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]  # by names such as `bos_token`
    where: str

    def render(
        self, messages: Sequence[Mapping[str, object]], *, add_generation_prompt: bool = True, **variables: object
    ) -> str:
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=add_generation_prompt, **self.special_tokens, **variables
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses the conversation: {error}") from error

    def check_variables(self, names: Iterable[str]) -> None:
        """A template passes over a variable that it does not know."""
        words = set(re.findall(r"\w+", self.source)) - {"messages", "add_generation_prompt", *self.special_tokens}
        for name in (name for name in names if name not in words):
            fix = f"{did_you_mean(name, sorted(words))}Correct `chat_template_kwargs`."
            raise InputError(f"The model's chat template takes no `{name}`.", fix, self.where)

    def after_answer(self) -> str:
        """What follows the model's own turn. Empty if the template cannot tell."""
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": (answer := "\ue000")}]
        try:
            return self.render(messages, add_generation_prompt=False).partition(answer)[2]
        except InputError:
            return ""

    @cached_property
    def _compiled(self) -> Template:
        """With the additions that transformers gives a template."""

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            # `generation` blocks only mark text for training, and `with` blocks render the same.
            return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", self.source))
        except TemplateError as error:
            raise InputError(f"Cannot read the chat template: {error}", "Correct or remove it.", self.where) from error
