"""Rules that the source keeps to."""

import ast
import re
import sys
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import elbowroom as er

SOURCE = Path(er.__file__).parent
BASE = ["core", "report", "native", "planning", "devices"]
FRAMEWORKS = ["torch", "jax", "paddle"]
FEATURES = "batches budgets compiles discovery leaks precisions switches verification".split()
FRONT_ENDS = ["__init__", "__main__", "cli", "dtr", "integrations"]
LAYERS = [*([package] for package in BASE), FRAMEWORKS, FEATURES, FRONT_ENDS]
LEVELS = {package: level for level, layer in enumerate(LAYERS) for package in layer}


def test_import_help_and_making_a_budget_load_no_framework(python):
    python(
        """
        import sys
        import elbowroom as er
        from elbowroom.cli.main import main
        er.budget("1GB")
        er.dtr.eviction_threshold = "1GB"
        main([])
        assert [getattr(er, name) for name in er.__all__]
        er.MemoryChecker().checkpoint(), er.holders(er), er.release(), er.find_leaks(int, 0, 1)
        assert not {"torch", "jax", "paddle", "numpy", "IPython"} & set(sys.modules)
        """
    )


def test_missing_torch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for start in (er.budget("1GB").__enter__, er.dtr.enable):
        with pytest.raises(ImportError, match="PyTorch is not installed") as caught:
            start()
        assert isinstance(caught.value, er.Error)


def test_missing_jax_is_named(python):
    python(
        """
        import sys, pytest
        import elbowroom as er
        sys.modules["jax"] = None
        with pytest.raises(er.Error, match="JAX is not installed"):
            er.jax.value_and_grad
        """
    )


def test_an_old_torch_is_named(monkeypatch):
    import torch

    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"2\.11 or later.*2\.9\.1"), er.budget():
        pass


def test_private_torch_calls_stay_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._[A-Za-z]|\._(version|base|cdata|schema)\b")
    assert users_of(private) == ["torch/private/__init__.py", "torch/private/compiler.py"]


def test_so_do_those_of_jax_and_paddle():
    assert users_of(re.compile(r"jax\._|\._arrays\b|\bjaxlib\b")) == ["jax/private.py"]
    assert users_of(re.compile(r"paddle\.base|TENSOR\._[a-z]")) == ["paddle/private.py"]


def users_of(pattern):
    paths = [path for path in sorted(SOURCE.rglob("*.py")) if pattern.search(path.read_text())]
    return [path.relative_to(SOURCE).as_posix() for path in paths]


def test_imports_form_no_circle():
    try:
        TopologicalSorter(imports()).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_every_package_has_a_layer():
    assert set(map(package_of, imports())) == set(LEVELS)


def test_packages_import_only_from_lower_layers():
    def allowed(ours, theirs):
        if ours in FRAMEWORKS and theirs in FRAMEWORKS:
            return ours == theirs
        return LEVELS[theirs] <= LEVELS[ours]

    wrong = [
        f"{module} imports {name}"
        for module, names in imports().items()
        for name in sorted(names & imports().keys())
        if not allowed(package_of(module), package_of(name))
    ]
    assert wrong == []


@pytest.mark.parametrize("package", [*BASE, *FRAMEWORKS, "leaks"])
def test_a_package_imports_no_framework_but_its_own(package):
    others = set(FRAMEWORKS) - {"torch" if package == "native" else package}
    wrong = [
        f"{module} imports {name}"
        for module, names in imports().items()
        for name in sorted(names)
        if package_of(module) == package and name.partition(".")[0] in others
    ]
    assert wrong == []


def package_of(module):
    return [*module.split("."), "__init__"][1]


@cache
def imports():
    """What each module imports: also in functions, for type checks, and by a name in a string."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    paths = {module.removesuffix(".__init__"): path for module, path in paths.items()}
    return {module: set(imported_by(path, paths)) - {module} for module, path in paths.items()}


def imported_by(path, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in modules else node.module
        elif isinstance(node, ast.Constant) and node.value in modules and "." in node.value:
            yield node.value


def test_every_yes_in_the_support_table_names_a_test():
    tests = Path(__file__).parent
    rows = re.findall(r"\| Yes.*\|(.*)\|", (tests.parent / "docs" / "limits.md").read_text())
    assert len(rows) > 10
    for cell in rows:
        file, _, name = cell.strip(" `").partition("::")
        assert f"def {name or 'test_'}" in (tests / file).read_text()
