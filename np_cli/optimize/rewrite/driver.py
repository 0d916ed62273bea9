"""Applying rules until none fires."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from np_cli.optimize.rewrite.editor import Editor
from np_cli.optimize.rewrite.nodes import Refused, bodies, is_quantized, operator, require
from np_cli.optimize.rewrite.rules import Phase, Replacement, RewriteRule

# A rewrite's nodes are one generation after its root. Only rules that undo each other get this far.
_MAX_GENERATION = 64
_DEAD_CODE = "PatternHandlerRemoveDeadend"


class RuleError(Exception):
    """A handler crashed, went round in a loop, or changed the model's outputs."""

    def __init__(self, handler: str, problem: str) -> None:
        super().__init__(f"{handler}: {problem}")
        self.handler = handler
        self.warning = f"{handler} was left out, because {problem.rstrip('.')}. This is a fault in np."


class Driver:
    """Rewrites a model in place. Where several rules match a node, the first wins.

    The rewrites always come in the same order, so stopping after `limit` of them can find one that is wrong.
    """

    def __init__(self, model: ir.Model, rules: Sequence[RewriteRule], limit: int | None = None) -> None:
        model.graph.sort()
        self.editor = Editor(model)
        self.history: list[str] = []  # the handler of each rewrite
        self._model = model
        self._rules = rules
        self._limit = limit
        self._by_root: dict[tuple[Phase, str | None], list[RewriteRule]] = {}
        self._generation: dict[ir.Node, int] = {}
        self._quiet: set[Phase] = set()
        self._out_of_order = False

    @property
    def exhausted(self) -> bool:
        return len(self.history) == self._limit

    def simplify(self) -> None:
        """Repeats normal forms, folding and fusion until nothing changes."""
        while True:
            changed = [self._run(phase) for phase in (Phase.NORMALIZE, Phase.FOLD, Phase.FUSE)]
            if not any(changed) and not self._run(Phase.FUSE_LAST):
                return

    def finish(self) -> None:
        """Combines modules, and records every value's type and shape."""
        self._run(Phase.COMBINE)
        # An initializer is not a node, so no rule is ever tried on one.
        if not self.exhausted and any(rule.name == _DEAD_CODE for rule in self._rules):
            dropped = sum(map(self.editor.drop_unused_initializers, self._model.graphs()))
            self.history += [_DEAD_CODE] * bool(dropped)
        self.editor.inference.record(self._model)

    def _run(self, phase: Phase) -> bool:
        """Takes one phase to its fixed point. Returns whether anything changed."""
        before = len(self.history)
        while phase not in self._quiet:
            if self._sweep(phase):
                self._quiet.clear()
            else:
                self._quiet.add(phase)
        return len(self.history) > before

    def _sweep(self, phase: Phase) -> bool:
        """Works through the nodes in order. New nodes go to the front, so a whole chain folds in one sweep."""
        self.editor.begin_sweep()
        before = len(self.history)
        worklist = deque(_bodies_first(self._model.graph))
        while worklist and not self.exhausted:
            node = worklist.popleft()
            if node.graph is not None:
                self._refresh(node)
                worklist.extendleft(reversed(self._try_rules(phase, node)))
        if self._out_of_order:
            self._model.graph.sort()
            self._out_of_order = False
        return len(self.history) > before

    def _refresh(self, node: ir.Node) -> None:
        editor = self.editor
        if node in editor.stale or node.op_type == "If":  # its branches may have changed
            editor.stale.discard(node)
            before = [editor.facts(value) for value in node.outputs]
            editor.inference.infer(node)
            if before != [editor.facts(value) for value in node.outputs]:
                editor.stale.update(node.successors())

    def _try_rules(self, phase: Phase, node: ir.Node) -> list[ir.Node]:
        key = phase, operator(node)
        if key not in self._by_root:
            self._by_root[key] = [r for r in self._rules if r.phase is phase and (key[1] in r.roots or not r.roots)]
        if not (rules := self._by_root[key]):
            return []
        self.editor.root = node
        frozen = is_quantized(node)
        for rule in rules:
            if frozen and not rule.enters_quantized:
                continue
            try:
                added = self.editor.commit(self._by_value(node, rule.rewrite(self.editor, node)))
            except Refused:
                self.editor.discard()
                continue
            except Exception as error:
                raise RuleError(rule.name, f"it failed on node {node.name}: {error!r}") from error
            self.history.append(rule.name)
            generation = self._generation.get(node, 0) + 1
            if generation > _MAX_GENERATION:
                raise RuleError(rule.name, f"it went round in a loop at node {node.name}")
            self._generation.update(dict.fromkeys([node, *added], generation))
            return added
        return []

    def _by_value(self, node: ir.Node, replacement: Replacement) -> Mapping[ir.Value, ir.Value]:
        if isinstance(replacement, Mapping):  # its values may have readers before the root
            self._out_of_order |= bool(replacement)
            return replacement
        values = [replacement] if isinstance(replacement, ir.Value) else replacement
        require(not any(map(self.editor.is_used, node.outputs[len(values) :])), "another output is read")
        if node.op_type == "Identity" and node.outputs[0].is_graph_output():
            becomes_constant = values[0] in self.editor.inference.small
            require(becomes_constant or self.editor.can_take_over_output(values[0]), "an output needs its own node")
        return dict(zip(node.outputs, values, strict=False))


def _bodies_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in bodies(node):
            yield from _bodies_first(body)
        yield node
