"""What one memory did during a measurement, and the text that explains it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from ._sizes import show

MOST_ROWS = 6


@dataclass(frozen=True)
class Part:
    """A module or a source line, and how much more it held than at the start."""

    name: str
    bytes: int
    # A module's class, or a line's function.
    aside: str = ""
    place: tuple[str, int] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Growth:
    """How far the bytes in use were over those at the start, leaving out the context and libraries, and where."""

    bytes: int = 0
    modules: tuple[Part, ...] = ()
    lines: tuple[Part, ...] = ()

    def tables(self, when: str, sign: str) -> list[str]:
        rows = []
        for kind, parts in (("module", self.modules), ("line", self.lines)):
            # Each module follows its parent, so the largest are shown in the order that they have.
            largest = sorted(parts, key=lambda part: -part.bytes)[:MOST_ROWS]
            shown = [part for part in parts if part in largest and part.bytes * 100 >= self.bytes]
            rows += [f"{when}, by {kind}:"] if shown else []
            rows += [f"{sign + show(part.bytes):>12}  {part.name}  {part.aside}".rstrip() for part in shown]
        return rows


@dataclass(frozen=True)
class Figures:
    """One memory's figures, in bytes. All are None where there is no such memory, or no result.

    peak:        the highest total
    peak_in_use: the highest total less what was cached
    needed:      `peak_in_use`, over what was in use at the start
    kept:        in use at the end, over what was in use at the start; negative if memory was freed
    device:      a GPU's index, as in `nvidia-smi`
    caveat:      why the figures may be wrong, if they may
    """

    peak: int | None = None
    peak_in_use: int | None = None
    needed: int | None = None
    kept: int | None = None
    device: int | None = None
    caveat: str | None = None
    # The caveat is only that the peak may have been higher.
    misses_only_peaks: bool = field(default=False, repr=False)
    # How much of `at_peak` may be a cost of first use all the same.
    unsure: int = field(default=0, repr=False)
    at_peak: Growth = field(default=Growth(), repr=False)
    at_end: Growth = field(default=Growth(), repr=False)

    def __bool__(self) -> bool:
        return self.peak is not None

    @property
    def name(self) -> str:
        return "Host" if self.device is None else f"GPU {self.device}"

    @property
    def sign(self) -> str:
        """The host's lines are estimates."""
        return "~" if self.device is None else ""

    def as_dict(self) -> dict[str, int]:
        figures = {"peak": self.peak, "peak_in_use": self.peak_in_use, "needed": self.needed, "kept": self.kept}
        return {key: value for key, value in figures.items() if value is not None}


def read(answer: dict[str, Any]) -> Figures:
    """From the JSON of src/report/measured.rs."""
    in_use, own = answer["in_use"], answer["own"]

    def growth(size: int, parts: dict[str, Any]) -> Growth:
        modules = list(map(_part, parts["modules"]))
        # A container whose one child has it all says nothing.
        passed_on = {(it.name.rpartition(".")[0], it.bytes) for it in modules}
        telling = [it for it in modules if "." not in it.name or (it.name, it.bytes) not in passed_on]
        return Growth(size, tuple(telling), tuple(map(_part, parts["lines"])))

    return Figures(
        peak=answer["peak"],
        peak_in_use=in_use["peak"],
        needed=in_use["peak"] - in_use["start"],
        kept=in_use["end"] - in_use["start"],
        device=answer["device"],
        caveat=answer["caveat"],
        unsure=answer["unsure"],
        at_peak=growth(own["peak"] - own["start"], answer["at_peak"]),
        at_end=growth(own["end"] - own["start"], answer["at_end"]),
    )


def _part(part: dict[str, Any]) -> Part:
    name, place = part["name"], part["place"]
    aside = "" if part["aside"] in ("<module>", name.rpartition(".")[2]) else part["aside"]
    if place is None:
        return Part(name, part["bytes"], aside)
    # The collector learns a cell's number only when the cell has ended.
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if (cell := getattr(getattr(shell, "compile", None), "_filename_map", {}).get(place["file"])) is not None:
        name = f"In[{cell}]:{place['line']}"
    return Part(name, part["bytes"], aside, (place["file"], place["line"]))


def explain(memories: list[Figures]) -> str:
    rows = [f"{'':6}{'needed':>11}{'kept':>11}{'peak in use':>14}{'peak':>11}"]
    for it in memories:
        rows.append(f"{it.name:6}{show(it.needed):>11}{show(it.kept):>11}{show(it.peak_in_use):>14}{show(it.peak):>11}")
    rows.append("needed, kept: in use at the peak, and at the end, over the start.")
    for it in memories:
        first_use = (it.needed or 0) - it.at_peak.bytes
        notes = [f"Note: {it.caveat}."] if it.caveat else []
        if it.device is not None and first_use > 0:
            notes.append(f"{show(first_use)} of what it needed went to the context and libraries.")
        notes += it.at_peak.tables("Needed", it.sign)
        if it.at_end.bytes > 0 and it.at_end.lines != it.at_peak.lines:
            notes += it.at_end.tables("Kept", it.sign)
        rows += ["", it.name, *(f"  {note}" for note in notes)] if notes else []
    return "\n".join(rows)
