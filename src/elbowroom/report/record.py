"""The report of one block."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike

from elbowroom.core.errors import MissingFramework
from elbowroom.report import files
from elbowroom.report.data import ReportData


@dataclass(frozen=True)
class Report(ReportData):
    """What a block did. It holds no tensor."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write a page (`.html`) that needs no network, or the data (`.json`) for `load`.

        The page needs the extra `report`. It draws the block's heaviest step, or the refused one,
        by operator and not by seconds. What `extra` does not count is below zero. *The rest* is
        inputs, workspaces and optimizer state that is not managed, and under a `limit` the
        allocator's cache and the libraries. A JAX report has no chart, as XLA gives only a peak.

        With `detail` it also shows evictions by module and source line, so both forms then hold
        file names and lines of your source. It also simulates other budgets, down to the least that
        works. That needs one forward of at most 25,000 operators with a backward of its own, no
        refusal and nothing managed, and cannot know a GPU's fragmentation.
        """
        files.save(self, path)

    @staticmethod
    def load(path: str | PathLike[str]) -> Report:
        """Read a report that was saved as `.json`, by this release or an earlier one."""
        return files.load(path, Report)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """For notebooks."""
        try:
            return {"text/plain": str(self), "text/html": files.html(self, whole=False)}
        except MissingFramework as error:
            return {"text/plain": f"{self}\n{error}"}
