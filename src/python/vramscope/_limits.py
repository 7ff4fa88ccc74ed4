"""The limits that pytest's markers set, and how a measurement is held against them."""

from __future__ import annotations

from dataclasses import dataclass

from ._commands import inspect
from ._figures import MOST_ROWS, Figures, Growth
from ._locals import as_in_the_test
from ._measure import Measurement
from ._program import Error
from ._sizes import show


@dataclass(frozen=True)
class Limit:
    marker: str
    bytes: int

    @property
    def is_on_host(self) -> bool:
        return self.marker == "limit_host_memory"

    @property
    def is_on_leaks(self) -> bool:
        return self.marker == "limit_gpu_leaks"

    def memories(self, measurement: Measurement) -> list[Figures]:
        return [it for it in ([measurement.host] if self.is_on_host else measurement.gpus.values()) if it]

    def growth(self, figures: Figures) -> Growth:
        return figures.at_end if self.is_on_leaks else figures.at_peak

    def why_unchecked(self, measurement: Measurement) -> str | None:
        memories = self.memories(measurement)
        caveats = [it.caveat for it in memories if it.caveat and not (self.is_on_leaks and it.misses_only_peaks)]
        reason = next(iter(caveats), None) if memories else measurement.problem or "no NVIDIA GPU was found"
        return reason and f"{self.marker} could not be checked: {reason}"

    def breaches(self, measurement: Measurement) -> list[str]:
        """A paragraph for each memory that is surely over the limit."""
        sure = [it for it in self.memories(measurement) if not it.caveat or it.misses_only_peaks]
        return [self.explain(it) for it in sure if self.growth(it).bytes > self.bytes]

    def explain(self, figures: Figures) -> str:
        growth, verb = self.growth(figures), "kept" if self.is_on_leaks else "needed"
        sizes = [show(growth.bytes), show(self.bytes)]
        if sizes[0] == sizes[1]:
            sizes = [f"{growth.bytes:,} bytes", f"{self.bytes:,}"]
        where = "the host" if self.is_on_host else figures.name
        rows = [f"{self.marker}: the test {verb} {sizes[0]} on {where}, and the limit is {sizes[1]}."]
        rows += growth.tables(verb.capitalize(), figures.sign)
        return "\n".join(rows if self.is_on_host else rows + self.holders(figures))

    def holders(self, figures: Figures) -> list[str]:
        """The names that hold memory from the lines that have grown, or else the largest names."""
        if figures.at_end.bytes <= 0:
            return ["No name held any of it by the end of the test."]
        try:
            entries = [entry for device, entry in inspect()._entries if device == figures.device]
        except Error as error:
            return [f"Who holds it is not known: {error}"]
        places = {part.place for part in figures.at_end.lines}
        its_own = [it for it in entries if it["place"] and (it["place"]["file"], it["place"]["line"]) in places]
        whose = "memory from these lines" if its_own else "this process's memory"
        rows = [f"Who still holds {whose}:" if self.is_on_leaks else f"Who held {whose} as the test returned:"]
        for entry in (its_own or entries)[:MOST_ROWS]:
            names = " and ".join(map(as_in_the_test, entry["paths"])) or "nothing in Python"
            names = names if entry["kind"] in ("variable", "local", "native") else f"{names} ({entry['kind']})"
            rows.append(f"{show(entry['bytes']):>12}  {_printable(names)}")
            rows += [f"{'':14}-> {_printable(entry['remedy'])}"] if self.is_on_leaks and entry["remedy"] else []
        return rows if entries else []


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
