"""Rules that the source keeps to."""

import ast
import re
import sys
from pathlib import Path

import pytest

import elbowroom as er

SOURCE = Path(er.__file__).parent
LAYERS = ["core", "report", "planning", "devices", "torch"]


def test_import_help_and_making_a_budget_load_no_framework(python):
    python(
        """
        import sys
        import elbowroom as er
        from elbowroom.cli.main import main
        er.budget("1GB")
        er.dtr.eviction_threshold = "1GB"
        main([])
        assert not {"torch", "jax", "numpy"} & set(sys.modules)
        """
    )


def test_missing_torch_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for start in (er.budget("1GB").__enter__, er.dtr.enable):
        with pytest.raises(ImportError, match="PyTorch is not installed") as caught:
            start()
        assert isinstance(caught.value, er.Error)


def test_an_old_torch_is_named(monkeypatch):
    import torch

    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"2\.11 or later.*2\.9\.1"), er.budget():
        pass


def test_private_torch_calls_stay_in_one_module():
    private = re.compile(r"torch(\.\w+)*\._[A-Za-z]|\._(version|base|cdata|schema)\b")
    users = [path.name for path in SOURCE.rglob("*.py") if private.search(path.read_text())]
    assert users == ["private.py"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    allowed = {f"elbowroom.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]}
    for path in (SOURCE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = getattr(node, "module", node.names[0].name)
                package = ".".join(name.split(".")[:2])
                assert package in allowed or not name.startswith("elbowroom"), path
                assert layer == "torch" or not name.startswith("torch"), path


def test_every_yes_in_the_support_table_names_a_test():
    tests = Path(__file__).parent
    rows = re.findall(r"\| Yes.*\|(.*)\|", (tests.parent / "docs" / "stacks.md").read_text())
    assert len(rows) > 10
    for cell in rows:
        file, _, name = cell.strip(" `").partition("::")
        assert f"def {name or 'test_'}" in (tests / file).read_text()
