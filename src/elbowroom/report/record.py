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
        """Write a page (`.html`) that needs no network, or the data (`.json`) for `load`."""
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
