"""Every handler that acts on a program. Importing this imports PyTorch."""

from np_cli.optimize.handlers.program import cleanup, in_place
from np_cli.optimize.handlers.program.rules import RULES

# Removal comes first, so that an in-place update of a counter is dropped and not made functional.
_FAMILIES = [cleanup.__name__, in_place.__name__]
PROGRAM_RULES = tuple(sorted(RULES.values(), key=lambda rule: _FAMILIES.index(rule.rewrite.__module__)))
