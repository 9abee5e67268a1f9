"""One Markdown file, written again after each result, so that it is whole whenever the run ends."""

import collections
import time
from pathlib import Path

from benchmarks import report
from benchmarks.accelerator.parts import JOBS, STEPS, Part

_SCALES = {STEPS: 1e3, JOBS: 1}
_NOT_RUN = {"skipped": "not run"}
_PEERS = {"Flax": ("flax",), "PyTorch": ("torch",)}


class Report:
    def __init__(self, path: Path, plan: list[Part]) -> None:
        self.path, self._began = path, time.monotonic()
        #: By title, row and library. Ratios are to the first library, so jaxcnn comes first.
        self.results: dict[str, dict[str, dict]] = collections.defaultdict(dict)
        for part in plan:
            for row in part.rows:
                self.results[part.title].setdefault(row, {"jaxcnn": _NOT_RUN})[part.library] = (
                    _NOT_RUN
                )
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, part: Part, row: str, result: dict) -> None:
        self.results[part.title][row][part.library] = result
        self._write()

    def cell(self, part: Part, row: str) -> str:
        result = self.results[part.title][row][part.library]
        return result.get("found") or report.cell(result, "seconds", _SCALES.get(part.title, 1))

    def failures(self) -> list[str]:
        """Those of jaxcnn's rows that gave an error or a wrong result."""
        return [name for name, result in self._own_rows() if result.get("skipped") == "failed"]

    def verdict(self) -> str:
        missing = [name for name, result in self._own_rows() if "skipped" in result]
        if self.failures():
            return f"Failed: {'; '.join(self.failures())}."
        return f"Unfinished: {'; '.join(missing)}." if missing else "Every check passed."

    def _own_rows(self) -> list[tuple[str, dict]]:
        return [
            (f"{title}, {row}", case["jaxcnn"])
            for title, cases in self.results.items()
            for row, case in cases.items()
        ]

    def _write(self) -> None:
        seconds = time.monotonic() - self._began
        sections = ["# jaxcnn on this machine", f"{self.verdict()} It took {seconds:.0f} s."]
        for title, cases in self.results.items():
            sections += [
                f"## {title}",
                _timings(title, cases) if title in _SCALES else _checks(cases),
            ]
            sections += [
                f"{row}, {library}:\n\n```\n{result['error']}```"
                for row, case in cases.items()
                for library, result in case.items()
                if "error" in result
            ]
        self.path.write_text("\n\n".join(sections) + "\n", "utf-8")


def _checks(cases: dict[str, dict]) -> str:
    results = {row: case["jaxcnn"] for row, case in cases.items()}
    return "\n".join(f"- {row}: {r.get('found') or r['skipped']}" for row, r in results.items())


def _timings(title: str, cases: dict[str, dict]) -> str:
    table = report.measure_table(
        cases, ["jaxcnn", "flax", "torch"], _PEERS, "seconds", _SCALES[title]
    )
    notes = {
        f"- {result['note']}": None
        for case in cases.values()
        for result in case.values()
        if "note" in result
    }
    return "\n".join([table, "", *notes]).rstrip()
