"""Reading the Python that Inductor generates for a graph, and adding what a budget needs to it.

Such a module defines kernels, and a function `call` that allocates buffers and launches them in a
straight line, or calls subgraphs that do. What is not recognised is left as it is, and then its
results are kept.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom.torch.costs import GENERATED_SECONDS_PER_ELEMENT

BLANK, STAND_IN = "_elbowroom_blank", "_elbowroom_stand_in"
"""The functions that the rewritten code calls."""

_SIGNATURES = {
    "cpp_fused": re.compile(r"void\s+\w+\(([^)]*)\)"),
    "triton_poi_ triton_per_ triton_red_ triton_for_": re.compile(r"\ndef triton_\w*\((.*)\):"),
}
"""By how a kernel's name begins. Templates and users' own kernels name their pointers freely."""
_POINTER = re.compile(r"\b(in|out|in_out)_ptr\d+\b")
_RACES = re.compile(
    r"""
    \batomic_add(_vec)?[(<] | \btl\.atomic_ | \btranspose_mxn<.*,true>
    | (?<!slice_)(?<!select_)scatter | index_put | index_copy
    # A store to a place that was computed from data, whatever the kernel is named.
    | store\(\w*out_ptr\d+\ \+\ [^,\n]*\btmp\d
    | out_ptr\d+\[[^]\n]*\btmp\d[^]\n]*\]\ \+?=
    """,
    re.VERBOSE,
)
_BUFFER = re.compile(r"buf\d+")


class Kernel(NamedTuple):
    uses: list[str]
    """For each argument "in", "out" or "in_out", or "" if it is no pointer."""
    repeats: bool
    seconds_per_element: float = 0


class Module:
    def __init__(self, source: str) -> None:
        tree, self._lines = ast.parse(source), source.split("\n")
        self.kernels = dict(_kernels(_definitions(tree, self._lines)))
        classes = [one.body for one in tree.body if isinstance(one, ast.ClassDef)]
        functions = [one for body in (tree.body, *classes) for one in body]
        defined = [one for one in functions if isinstance(one, ast.FunctionDef)]
        (self._call,) = [one for one in defined if one.name == "call"]
        self._subgraphs = [one for one in defined if _is_subgraph(one)]

    def call(self, is_training_forward: bool) -> ast.Module:
        """A module that defines only `call` and its subgraphs."""
        functions: list[ast.FunctionDef] = [*self._subgraphs, self._call]
        if is_training_forward:
            for function in functions:
                self._declare_blanks(function)
            self._let_go_of_results()
        return ast.fix_missing_locations(ast.Module([*functions], []))

    def _declare_blanks(self, function: ast.FunctionDef) -> None:
        """A dead buffer that is used again would tie its new contents to the old."""
        reused: set[str] = set()
        for body, statement in list(_statements(function.body)):
            line, names = self._lines[statement.lineno - 1], _names(statement)
            for name in sorted(reused.intersection(names)):
                if names.count(name) == 1 and self._ignores(statement, line, name):
                    _insert(body, statement, 0, f"{BLANK}({name})")
            reused.difference_update(names)
            if isinstance(statement, ast.Assign) and line.endswith("# reuse"):
                reused.update(_names(statement.targets[0]))

    def _ignores(self, statement: ast.stmt, line: str, name: str) -> bool:
        """Whether the first use of a buffer shows that it was not taken for an in-place kernel."""
        if line.endswith("# alias"):  # a part of a concatenation
            return True
        if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
            return False
        callee = ast.unparse(call.func)
        if kernel := self.kernels.get(callee.removesuffix(".run")):
            outputs = [
                one for one, use in zip(call.args, kernel.uses, strict=False) if use == "out"
            ]
        elif callee.startswith("extern_kernels."):
            outputs = [one.value for one in call.keywords if one.arg == "out"]
        else:
            return False
        return name in map(ast.unparse, outputs)

    def _let_go_of_results(self) -> None:
        """After its last use, a buffer that will be returned gives way to a stand-in."""
        *steps, (_, last) = _statements(self._call.body)
        if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple)):
            return
        results, born, used = last.value.elts, dict[str, int](), dict[str, int]()
        for at, (_, statement) in enumerate(steps):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    used[node.id] = at
                    if isinstance(node.ctx, ast.Store):
                        born[node.id] = at
        places: dict[str, list[int]] = {}
        for place, result in enumerate(results):
            for name in filter(_BUFFER.fullmatch, _names(result)):
                places.setdefault(name, []).append(place)
        for name, its in places.items():
            needed = {one for place in its for one in _names(results[place])} - {name}
            at = used.get(name, -1)
            if at < 0 or any([_BUFFER.fullmatch(one) or born.get(one, -1) > at for one in needed]):
                continue
            lines = [f"_result{place} = {STAND_IN}({ast.unparse(results[place])})" for place in its]
            _insert(*steps[at], 1, "\n".join([*lines, f"del {name}"]))
            for place in its:
                results[place] = ast.Name(f"_result{place}", ast.Load())


def _is_subgraph(function: ast.FunctionDef) -> bool:
    """A repeated region, a branch or a loop's body. Like `call`, it takes its inputs in a list."""
    return function.name != "call" and [one.arg for one in function.args.args] == ["args"]


def _definitions(tree: ast.Module, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Names, with their source. That is in a string, or from torch 2.16 a Triton function."""
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            yield statement.name, "\n".join(lines[statement.lineno - 2 : statement.end_lineno])
        elif isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
            strings = [one.value for one in statement.value.args if isinstance(one, ast.Constant)]
            yield ast.unparse(statement.targets[0]), "\n".join(map(str, strings))


def _kernels(definitions: Iterator[tuple[str, str]]) -> Iterator[tuple[str, Kernel]]:
    for name, source in definitions:
        for starts, signature in _SIGNATURES.items():
            if (
                name.startswith(tuple(starts.split()))
                and len(found := signature.findall(source)) == 1
            ):
                uses = [
                    (m[1] if (m := _POINTER.search(one)) else "") for one in found[0].split(",")
                ]
                yield name, Kernel(uses, not _RACES.search(name + source), _price(source))


def _price(source: str) -> float:
    """A loop's body is written out again for its last elements, so a function counts once."""
    called = set(re.findall(r"\b(\w+)\(", source))
    return sum([price for name, price in GENERATED_SECONDS_PER_ELEMENT.items() if name in called])


def _statements(body: list[ast.stmt]) -> Iterator[tuple[list[ast.stmt], ast.stmt]]:
    """Each with the list that it is in. On a card, they are inside a guard for the device."""
    for statement in body:
        if isinstance(statement, ast.With):
            yield from _statements(statement.body)
        else:
            yield body, statement


def _names(node: ast.AST) -> list[str]:
    return [one.id for one in ast.walk(node) if isinstance(one, ast.Name)]


def _insert(body: list[ast.stmt], beside: ast.stmt, offset: int, code: str) -> None:
    new = ast.parse(code)
    for node in ast.walk(new):
        ast.copy_location(node, beside)
    at = body.index(beside) + offset
    body[at:at] = new.body
