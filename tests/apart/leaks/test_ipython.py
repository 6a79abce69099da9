"""Each test types into a real IPython, in a process of its own."""

import textwrap

import pytest

SHELL = """
from IPython.core.interactiveshell import InteractiveShell
import weakref
shell = InteractiveShell.instance(colors="nocolor")

def cell(text, ok=True):
    result = shell.run_cell(text, store_history=True)
    assert result.success is ok, result
    return str(result.error_in_exec or result.error_before_exec or "")

cell("import torch, weakref, elbowroom as er; alive = {}")
"""


def session(python, tmp_path, source):
    return python(SHELL + textwrap.dedent(source), IPYTHONDIR=str(tmp_path)).stdout


def test_tracebacks_and_outputs_are_named_and_then_freed(python, tmp_path):
    printed = session(
        python,
        tmp_path,
        '''
        cell("%xmode Verbose")
        cell("""
        def make(name, mib):
            tensor = torch.ones(mib << 18)
            alive[name] = weakref.ref(tensor)
            return tensor

        def train():
            activations = make("failed", 8)
            raise torch.OutOfMemoryError("out of memory")
        """)
        cell("make('shown', 4)")
        cell("named = make('named', 2); _77 = named; named")
        cell("train()", ok=False)
        cell("given = er.release(); shown = er.holders(alive['shown']())")
        cell("failed = er.holders(alive['failed']())")
        names = shell.user_ns
        assert {"Out[4]", "_4", "__"} <= set(names["shown"]), names["shown"]
        assert "sys.last_traceback.<locals of train>.activations" in names["failed"]
        assert len(names["shown"]) < 20 and len(names["failed"]) < 20
        failed, shown = names["given"].held[:2]
        assert set(shown.holders) == set(names["shown"]), shown
        assert "sys.last_value.__traceback__.<locals of train>.activations" in failed.holders
        assert all(one() is not None for one in names["alive"].values())

        cell("%load_ext elbowroom")
        cell("train()", ok=False)
        print("MAGIC")
        cell("%release")
        assert {name for name, one in names["alive"].items() if one() is not None} == {"named"}
        assert names["_77"] is names["named"]

        cell("6 * 7")
        cell("assert _ == 42 and list(Out.values()) == [42]")
        cell("_ = 'mine'")
        cell("%release  # again")
        cell("assert _ == 'mine'")
        assert "no arguments" in cell("%release named", ok=False)
        ''',
    )
    assert "20.0 MiB was freed" in printed.partition("MAGIC")[2]
    assert "2.0 MiB  named: float32[524288]" in printed.partition("MAGIC")[2]


@pytest.mark.long
def test_a_cell_under_a_budget(python, tmp_path):
    printed = session(
        python,
        tmp_path,
        r"""
        cell("%load_ext elbowroom")
        cell("from support import Tower, assert_nothing_is_on; model = Tower(); size = '2 MB'")
        step = "\nloss = model().sum()\nloss.backward()\n'value'"
        for line in ("--extra 2MB", "--extra '2 MB'  # tight", "--extra {size} --device cpu"):
            cell("%%budget " + line + step)
        cell("assert _ == 'value' and loss.grad_fn is not None")
        assert "out of memory" in cell("%%budget --extra 1KB" + step, ok=False)
        shown = []
        shell.display_pub.publish = lambda data, **_: shown.append(data["text/html"])
        shell.display_formatter.active_types = ["text/plain", "text/html"]
        cell("%%budget --extra 1KB --detail" + step, ok=False)
        assert "The step did not fit" in shown.pop()
        assert "division" in cell("%%budget 90%\n1 / 0", ok=False)
        assert "cannot read '1,5GB'" in cell("%%budget 1,5GB\nran = True", ok=False)
        assert "unrecognized" in cell("%%budget --extar 1GB\nran = True", ok=False)
        cell("assert_nothing_is_on(); assert 'ran' not in globals()")
        """,
    )
    assert printed.count("of 2.0 MiB (tensor bytes added, cpu)") == 3
    assert " 0 evictions" not in printed
