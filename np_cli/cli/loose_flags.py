"""Command lines as argparse takes them, which users of Quark's script bring: lists of words, and flags for vLLM."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from typer.core import TyperCommand

from np_cli.cli.flags import Command
from np_cli.errors import InputError

_PASSED_ON = "--engine-arguments"
_A_TYPO = 0.88  # how alike a flag is to one of np's; none of vLLM's comes as near
_WITHOUT_EQUAL = {
    "--early-stop": "np stops early unless it is given `--exhaustive`. `--walk adjacent` is Quark's order.",
    "--skip-baseline-eval": "Every verdict needs the baseline, which np evaluates once and keeps.",
    "--calib-seq-len": "`--sequence_length` sets the windows of the calibration text too.",
    "--granularity": "`--refine` goes on from partitions to each layer.",
    "--self-attn-only": "Use `--exclude mlp linear_attn`.",
    "--mlp-only": "Use `--exclude self_attn linear_attn`.",
    "--min-kv-scale": "np calibrates the cache's scales, with no floor.",
}


class LooseCommand(TyperCommand):
    """A flag that may be repeated takes several words too. Unknown flags go to `--engine-arguments`, if any."""

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        options = {name: each for each in self.get_params(context) for name in (*each.opts, *each.secondary_opts)}
        return super().parse_args(context, words if context.resilient_parsing else _strict(words, options))


def _strict(words: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    strict: list[str] = []
    taking: str | None = None  # the flag that further words belong to
    is_value = False
    for word in words:
        flag, equals, _ = word.partition("=")
        if is_value:
            strict.append(word)
        elif not word.startswith("-") or word[1:2].isdigit():
            if not taking:
                raise InputError(f"`{word}` belongs to no flag.", "Put its flag before it; `--help` lists them.")
            strict.append(f"{taking}={word}")
        elif option := options.get(flag):
            strict.append(word)
            taking, is_value = flag if option.multiple else None, not (equals or option.is_flag)
            continue
        elif _PASSED_ON in options:
            _check_foreign(flag, options)
            taking = _PASSED_ON
            strict.append(f"{taking}={word}")
        else:
            return [*strict, word]  # which is refused, with suggestions
        is_value = False
    return strict


def _check_foreign(flag: str, options: Mapping[str, Any]) -> None:
    if fix := _WITHOUT_EQUAL.get(flag.replace("_", "-")):
        raise InputError("np has no such flag.", fix, flag)
    if near := get_close_matches(flag, options, 1, _A_TYPO):
        raise InputError("np has no such flag.", f"Did you mean `{near[0]}`?", flag)


def loosely_parsed(command: Command) -> Command:
    vars(command)["parser"] = LooseCommand
    return command
