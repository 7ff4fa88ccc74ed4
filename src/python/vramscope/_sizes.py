"""Sizes as the binary reads and writes them: in binary units, as in `nvidia-smi`."""

from __future__ import annotations

import re

MiB = 2**20


def show(size: int | None) -> str:
    if size is None:
        return "-"
    if size < 0:
        return "-" + show(-size)
    mib = size / MiB
    if size < 1024:
        return f"{size} B"
    if mib < 0.9995:
        return f"{mib * 1024:.0f} KiB"
    if mib < 1023.5:
        return f"{mib:.{int(mib < 9.95)}f} MiB"
    return f"{mib / 1024:.1f} GiB"


def parse(size: object) -> int:
    """From a number of bytes, or from text such as "1.5 GiB"."""
    is_text_or_number = isinstance(size, (str, int, float))
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(?:i?b)?|b)?", str(size).strip().lower())
    if not (is_text_or_number and found):
        raise ValueError(f'{size!r} is not a size; write it like "512 MiB" or "2 GiB"')
    return round(float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " ")))
