"""Opening a .pt2 file without running code from it.

`torch.export.load` trusts its input. It unpickles the example inputs and any tensor subclass or custom object, loads
compiled libraries, evaluates shape expressions, imports the modules that a pytree names, and pastes names and guards
into Python source. Without `trust_code`, an archive must be free of all of those before PyTorch sees it.
"""

import ast
import io
import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive import PT2ArchiveReader

from np_cli.errors import InputError, first_line
from np_cli.models.source import TRUST_CODE

_SAVE_AGAIN = "Save it again with `torch.export.save`, in the PyTorch that np uses."
_RAW_FILES = r"data/(weights/weight|constants/tensor)_\d+|extra/.*|\.data/\w+|archive_(format|version)|byteorder"
_OPERATORS = (
    r"torch\.ops\.(aten|prims|quantized_decomposed|onnx|onnx_symbolic)\.(?!from_file\.|save\.|_print\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|map_impl|scan|while_loop|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(add|and_|eq|floordiv|ge|getitem|gt|le|lshift|lt|mod|mul|ne|neg|or_|pos|pow|rshift|sub|truediv)"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_[a-z]+"
)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
_NAME = r"[\w.@+-]*"
_PROSE = ("metadata", "guards_code", "torch_version")  # never run: guards are dropped after loading
_SYMBOL = r"[a-z]{1,2}\d+"
_SYMPY_NAMES = frozenset({
    "Abs", "Add", "And", "CeilDiv", "CeilToInt", "CleanDiv", "Eq", "Equality", "ExprCondPair", "Float", "FloatPow",
    "FloatTrueDiv", "FloorDiv", "FloorToInt", "GreaterThan", "Identity", "IntTrueDiv", "Integer", "LessThan", "Max",
    "Min", "Mod", "ModularIndexing", "Mul", "Ne", "Not", "Or", "Piecewise", "Pow", "PowByNatural", "PythonMod",
    "Rational", "RoundToInt", "StrictGreaterThan", "StrictLessThan", "Symbol", "ToFloat", "TruncToFloat", "TruncToInt",
    "Unequality", "Where", "ceiling", "false", "floor", "oo", "true",
})  # fmt: skip


class _Untrusted(Exception):
    pass


def load_program(path: Path, *, trust_code: bool = False) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError("The file is truncated, or is not a .pt2 archive.", _SAVE_AGAIN, str(path))
    logging.disable(logging.WARNING)  # PyTorch logs a traceback for each format that it tries
    try:
        with path.open("rb") as file:
            if not trust_code:
                _vet(file)
                file.seek(0)
            program = torch.export.load(file)
    except _Untrusted as error:
        raise InputError(f"Loading this program can run code: it holds {error}.", TRUST_CODE, str(path)) from error
    except Exception as error:
        raise InputError(f"PyTorch cannot read the program: {first_line(error)}", _SAVE_AGAIN, str(path)) from error
    finally:
        logging.disable(logging.NOTSET)
    program._guards_code = []
    on_cpu = all(tensor.device.type == "cpu" for tensor in program.state_dict.values())
    return program if on_cpu else move_to_device_pass(program, "cpu")


def _vet(file: io.BufferedReader) -> None:
    if "version" in zipfile.ZipFile(file).namelist():
        raise _Untrusted("pickled weights, in the format of PyTorch 2.7 and before")
    file.seek(0)
    archive = PT2ArchiveReader(file)  # PyTorch's own reader, so that what is vetted is what it will load
    for name in archive.get_file_names():
        if re.fullmatch(r"models/\w+\.json", name):
            _vet_json(json.loads(archive.read_bytes(name)), "")
        elif re.fullmatch(r"data/(weights|constants)/\w+_config\.json", name):
            for stored, payload in json.loads(archive.read_bytes(name))["config"].items():
                if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
                    raise _Untrusted(f"a pickle ({stored})")
                _vet_json([stored, payload], "")
        elif re.fullmatch(r"data/sample_inputs/\w+\.pt", name):
            _vet_examples(archive.read_bytes(name))
        elif not re.fullmatch(_RAW_FILES, name):
            raise _Untrusted(f"a pickle or compiled code ({name})")


def _vet_examples(content: bytes) -> None:
    """PyTorch tries its restricted unpickler on these, and falls back to the real one."""
    try:
        if content:
            torch.load(io.BytesIO(content), weights_only=True)
    except Exception as error:
        raise _Untrusted("a pickle of more than tensors (its example inputs)") from error


def _vet_json(item: Any, key: str) -> None:
    if isinstance(item, dict):
        for name, value in item.items():
            _vet_text(name, "")
            # Text that an operator takes is quoted when it is pasted; text that the model takes is not.
            is_quoted = key == "arg" and name in ("as_string", "as_strings")
            if name not in _PROSE and not is_quoted:
                _vet_json(value, name)
    elif isinstance(item, list):
        for value in item:
            _vet_json(value, key)
    elif isinstance(item, str):
        _vet_text(item, key)


def _vet_text(text: str, key: str) -> None:
    if key in ("in_spec", "out_spec"):
        _vet_tree(json.loads(text)[1])
    elif key == "expr_str":
        if not all(map(_is_arithmetic, ast.walk(ast.parse(text, mode="eval")))):
            raise _Untrusted(f"the shape expression {text[:80]!r}")
    elif key in ("target", "as_operator"):
        if not re.fullmatch(_OPERATORS, text):
            raise _Untrusted(f"a call to {text[:80]!r}")
    elif not re.fullmatch(_NAME, text) and not (key == "" and re.fullmatch(r"[\w */+-]+", text)):  # such as 2*s0
        raise _Untrusted(f"the name {text[:80]!r}")


def _vet_tree(tree: dict[str, Any]) -> None:
    """Other containers' contexts can name a module to import."""
    is_plain = tree["type"] in (*_CONTAINERS, "collections.namedtuple") or tree["type"].startswith("transformers.")
    if not is_plain or not re.fullmatch(r'[\w.", \[\]-]*', str(tree["context"])):
        raise _Untrusted(f"inputs or outputs of the type {str(tree['type'])[:80]!r}")
    for child in tree["children_spec"]:
        _vet_tree(child)


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _SYMPY_NAMES or bool(re.fullmatch(_SYMBOL, node.id))
    if isinstance(node, ast.Constant):  # sympy parses a string argument in its turn
        return not isinstance(node.value, str) or bool(re.fullmatch(rf"{_SYMBOL}|[\d.e+-]+", node.value))
    parts = ast.Expression, ast.Call, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Load
    return isinstance(node, (*parts, ast.operator, ast.unaryop, ast.cmpop))
