"""`%load_ext elbowroom` adds two magics to IPython.

`%release` is `release`, and also frees the last traceback and the output history. Variables that
you have named are kept. `%%budget [LIMIT] [--extra SIZE] [--device NAME] [--detail]` runs a cell
under a budget, and prints the report. That cell cannot use `await` at its top level.
"""

from __future__ import annotations

import ast
import gc
import sys
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import output_can_be_silenced
from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

from elbowroom.budgets import Budget, budget
from elbowroom.core.errors import BadValue, BudgetExceeded
from elbowroom.leaks.releases import give_back

_LAST = "_", "__", "___"


def load_ipython_extension(shell: Any) -> None:
    budgets: dict[str, Budget] = {}  # so that a cell which is run again has been learnt

    def release(line: str) -> None:
        """Free what the last traceback and the output history hold, and list what is left.

        Variables that you have named are kept. `%debug` has no traceback afterwards.
        """
        if _words(line):
            raise UsageError("%release takes no arguments. To free a variable, `del` it first.")
        print(give_back(first=("tracebacks and output history", partial(_forget, shell))))

    @output_can_be_silenced
    def budget(line: str, cell: str) -> object:
        """Run the cell under a budget: %%budget [LIMIT] [--extra SIZE] [--device NAME].

        With --detail, the whole report is shown, with modules and source lines.
        """
        if line not in budgets:
            budgets[line] = _budget(line)
        fit = budgets[line]
        try:
            with fit:
                result = _run(shell, cell)
        except BudgetExceeded:
            if fit.detail:
                display(fit.report)  # type: ignore[no-untyped-call]
            raise
        if fit.detail:
            display(fit.report)  # type: ignore[no-untyped-call]
        else:
            print(fit.report.summary())
        return result

    shell.register_magic_function(release, "line")
    shell.register_magic_function(budget, "cell")


def _forget(shell: Any) -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = shell.last_execution_result = None
    names, own, hook = shell.user_ns, shell.user_ns_hidden, shell.displayhook
    outputs = shell.history_manager.output_hist
    # IPython records what it has put into the namespace. Anything else there is the user's.
    for name in [name for name in own if name in _LAST or name.removeprefix("_").isdigit()]:
        if name in names and names[name] is own[name]:
            del names[name]
        del own[name]
    outputs.clear()
    for name in _LAST:
        setattr(hook, name, "")
    shell.push({name: "" for name in _LAST if name not in names}, interactive=False)
    gc.collect()  # showing a traceback leaves it in a cycle


def _words(line: str) -> list[str]:
    return [word.strip("'\"") for word in line.partition("#")[0].split()]


def _budget(line: str) -> Budget:
    parser = MagicArgumentParser("%%budget", add_help=False)  # type: ignore[no-untyped-call]
    # A size may be written as two words.
    parser.add_argument("limit", nargs="*")
    parser.add_argument("--extra", nargs="+")
    parser.add_argument("--device")
    parser.add_argument("--detail", action="store_true")
    options = parser.parse_args(_words(line))
    limit, extra = (" ".join(words) if words else None for words in (options.limit, options.extra))
    try:
        return budget(limit, extra=extra, device=options.device, detail=options.detail)
    except BadValue as error:
        raise UsageError(str(error)) from None


def _run(shell: Any, cell: str) -> object:
    """The value of the last expression. `run_cell` would show an error and then go on."""
    source = shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.execution_count, raw_code=cell)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    spaces = shell.user_global_ns, shell.user_ns
    exec(shell.compile(tree, file, "exec"), *spaces)
    if last is None:
        return None
    return eval(shell.compile(ast.Expression(last.value), file, "eval"), *spaces)
