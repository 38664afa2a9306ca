"""The layout: imports run one way, torch's private names stand in one file, and all that is public is documented."""

import ast
import doctest
import graphlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
from test_promises import public_modules

import agron_kernels as ak

PACKAGE = Path(ak.__file__).parent
FLOORS = [
    ["_backends", "_version"],
    ["_core"],
    ["accumulate", "checking", "clip", "ema", "loss_scale", "losses"],
    ["optim", "train_step"],
    ["_cli", "_released", "__init__", "__main__", "algorithms", "integrations"],
]
FLOOR_OF = {name: floor for floor, names in enumerate(FLOORS) for name in names}
WITHIN_A_FLOOR = {("train_step", "optim")}  # and any on the top floor
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """The files of the package that this one imports, wherever in it the statement stands."""
    package = ".".join(["agron_kernels", *path.parent.parts])
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found = [file_of(f"{base}.{alias.name}") or file_of(base) for alias in node.names]
        else:
            found = [file_of(alias.name) for alias in node.names] if isinstance(node, ast.Import) else []
        yield from filter(None, found)


def file_of(module):
    first, *rest = module.split(".")
    candidates = [Path(*rest, "__init__.py"), Path("/".join(rest) + ".py")] if first == "agron_kernels" else []
    return next((path for path in candidates if path in TREES), None)


def test_imports_run_down_the_floors():
    wrong = []
    for path in TREES:
        for imported in imports_of(path):
            own, other = (each.parts[0].removesuffix(".py") for each in (path, imported))
            is_down = FLOOR_OF[other] < FLOOR_OF[own] or FLOOR_OF[own] == len(FLOORS) - 1
            if own != other and not is_down and (own, other) not in WITHIN_A_FLOOR:
                wrong.append(f"{path} imports {imported}")
    assert wrong == []


def test_no_imports_form_a_cycle():
    order = list(graphlib.TopologicalSorter({path: set(imports_of(path)) for path in TREES}).static_order())
    assert len(order) == len(TREES) > 50


def private_attributes(tree):
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and re.match(r"_[a-zA-Z]", node.attr))
    return [node for node in nodes if node.attr not in ("_asdict", "_fields", "_make", "_replace")]


def test_private_names_of_other_packages_are_used_only_in_torch_compat():
    """A private attribute is either one that the same file defines, or one of the few listed here."""
    allowed = {"_getframe", "_patch_lang_tensor"}  # of Python, and of the interpreter of Triton 3.6
    wrong = []
    for path, tree in TREES.items():
        nodes = list(ast.walk(tree))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        defined |= {
            node.attr for node in private_attributes(tree) if ast.unparse(node.value) in ("self", "cls", "super()")
        }
        used = {node.attr for node in private_attributes(tree)} - defined - allowed
        used = {name for name in used if not name.startswith("_foreach_")}  # documented, and the benchmark's baselines
        statements = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        used |= {text for text in statements if re.match(r"(from|import) torch\S*(\._|.* import _)", text)}
        if path.name != "torch_compat.py":
            wrong += [f"{path}: {name}" for name in used]
    assert wrong == []


def public_objects():
    found = {
        f"{module.__name__}.{name}": getattr(module, name) for module in public_modules() for name in module.__all__
    }
    return {name: value for name, value in found.items() if callable(value)}


def test_public_docstrings_explain_every_argument_and_have_an_example():
    wrong = []
    for name, value in public_objects().items():
        text = value.__doc__ or ""
        arguments = inspect.signature(value).parameters
        wrong += [f"{name}: {a}" for a in arguments if not re.search(rf"^ +[\w*, ]*\b{a}\b[\w*, ]*:", text, re.M)]
        wrong += [f"{name}: no example"] * (">>>" not in text)
    assert wrong == []


def test_the_examples_in_public_docstrings_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent / "integrations")
    stand_in = pytest.importorskip("agron_stand_in")
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    for name, value in public_objects().items():
        test = doctest.DocTestParser().get_doctest(
            value.__doc__, {"torch": torch, "nn": torch.nn, "ak": ak}, name, name, 0
        )
        with stand_in.installed():
            runner.run(test, out=report.append)
    assert runner.tries > 50 and not report, "".join(report)
