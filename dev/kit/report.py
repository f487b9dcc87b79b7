"""The one report of all stages: report.md to read, and report.json, from which a later stage takes up the rest."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tables import format_row

STAGES = ("check", "speed", "startup", "deep", "llama")
# Capitals mark what needs attention. A check stays UNFINISHED in the report if its stage is killed.
PASSED, MET, SKIPPED = "passed", "met", "skipped"
FAILED, MISSED, TIMED_OUT, UNFINISHED = "FAILED", "MISSED", "TIMED OUT", "UNFINISHED"
FAILURES = (FAILED, TIMED_OUT, UNFINISHED)


@dataclass
class Figure:
    name: str
    value: str
    target: str = ""
    verdict: str = ""


@dataclass
class Result:
    stage: str
    check: str
    about: str
    status: str = UNFINISHED
    seconds: float = 0
    reason: str = ""  # why it failed or was skipped
    figures: list[Figure] = field(default_factory=list)
    listing: str = ""  # a table that a program printed

    def rows(self) -> list[list[str]]:
        rows = [[self.check, self.about, self.reason, "", f"{self.status} ({self.seconds:.0f} s)"]]
        return rows + [["", each.name, each.value, each.target, each.verdict] for each in self.figures]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Cells hold programs' messages, which must not be read as Markdown."""
    cells = [[re.sub(r"([\\|<*`\[])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    return "\n".join(map(format_row, [header, ["---"] * len(header), *cells]))


def tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in results).items())


class Report:
    def __init__(self, folder: Path, machine: dict[str, str]) -> None:
        self.markdown, self.json = folder / "report.md", folder / "report.json"
        self.machine = machine
        self.results: dict[tuple[str, str], Result] = {}
        folder.mkdir(parents=True, exist_ok=True)
        if not self.json.exists():
            return
        try:
            stored = json.loads(self.json.read_text())
            differing = [row for row in ("Kit", "Card") if stored["machine"][row] != machine[row]]
            for each in stored["results"]:
                self.add(Result(**{**each, "figures": [Figure(**figure) for figure in each["figures"]]}))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"'{self.json}' is not a report of this kit; name another folder with -o") from error
        for row in differing:
            raise ValueError(
                f"the report in '{folder}' is for '{stored['machine'][row]}', and this is '{machine[row]}'; "
                "name another folder with -o"
            )
        self.machine = stored["machine"] | machine

    def add(self, result: Result) -> None:
        """It replaces an earlier result of the same check."""
        self.results[result.stage, result.check] = result

    def text(self) -> str:
        parts = ["# GPU kit report", table(["Machine", ""], [list(row) for row in self.machine.items()])]
        for stage in STAGES:
            results = [each for each in self.results.values() if each.stage == stage]
            parts.append(f"## {stage}: {tally(results) or 'not run'}")
            if results:
                rows = [row for each in results for row in each.rows()]
                parts.append(table(["Check", "What", "Measured", "Target", "Result"], rows))
            for each in results:
                if each.listing:
                    parts += [f"### {each.check}", "\n".join(f"    {line}" for line in each.listing.splitlines())]
        return "\n\n".join(parts) + "\n"

    def save(self) -> None:
        stored = {"machine": self.machine, "results": [asdict(each) for each in self.results.values()]}
        for path, text in (self.json, json.dumps(stored, indent=1)), (self.markdown, self.text()):
            partial = path.with_suffix(".partial")
            partial.write_text(text, "utf-8")
            partial.replace(path)
