"""The table of times, in Markdown."""

from collections.abc import Sequence

from cells.backends.records import Record


def table(record: Record, rival: str, rival_seconds: Sequence[float]) -> str:
    """The rival's columns are left out if it has no times."""
    others = {"xla": [timing.xla_seconds for timing in record.timings]}
    others |= {rival: list(rival_seconds)} if rival_seconds else {}
    header = ["Cell", "dtype", "T, B, H", f"{record.kernel} ms"]
    header += [column for name in others for column in (f"{name} ms", f"Speedup over {name}")]
    rows = [header, ["---"] * len(header)]
    for timing, *theirs in zip(record.timings, *others.values(), strict=True):
        ours = timing.kernel_seconds
        row = [timing.cell, timing.dtype, ", ".join(map(str, timing.shape)), f"{1e3 * ours:.3f}"]
        rows.append(row + [text for s in theirs for text in (f"{1e3 * s:.3f}", f"{s / ours:.2f}x")])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
