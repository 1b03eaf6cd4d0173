"""What `gpu.py` finds: records that its steps append to a file, and the tables and the plot made of them."""

from __future__ import annotations

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

RECORDS = "gpu.jsonl"
EAGER_PEER = "PyTorch eager"
GRAPH_PEER = "PyTorch graphs"
# What is left out without each package.
OPTIONAL = {
    "hypothesis": "the tests of each op, and the other test files that use it",
    "gymnasium": "the tests and runs that need an environment",
    "torch": "the peers, and the tests that compare with PyTorch",
    "numba_cuda": "the Atari emulator",
    "ale_py": "the Atari games, so the emulator is timed on a cartridge of random drawing",
}


class Gpu(NamedTuple):
    description: str


class Timing(NamedTuple):
    job: str
    label: str
    threads: int | None
    median: float  # seconds
    p99: float
    nbytes: int


class Training(NamedTuple):
    label: str
    seconds: float
    success: float


class Emulation(NamedTuple):
    label: str
    cartridge: str
    consoles: int
    frames_a_second: float


class Outcome(NamedTuple):
    step: str
    result: str  # "ok", "failed" or "out of time"
    seconds: float
    output: str


def append(folder: Path, record: Gpu | Timing | Training | Emulation) -> None:
    """Save a record at once, so that it outlives a step that is killed."""
    with (folder / RECORDS).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"kind": type(record).__name__, **record._asdict()}) + "\n")


def table(headings: list[str], rows: list[list[str]]) -> list[str]:
    lines = [headings, ["---"] * len(headings), *rows]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def outcome_table(outcomes: list[Outcome]) -> list[str]:
    rows = []
    for outcome in outcomes:
        # The last line is pytest's summary, or an exception's message.
        last_line = outcome.output.strip().rpartition("\n")[2].strip("= ").replace("|", r"\|")
        rows.append([outcome.step, outcome.result, f"{outcome.seconds:.0f}", last_line[:200]])
    return table(["Step", "Result", "Seconds", "Last line of its log"], rows)


def timing_table(timings: list[Timing]) -> list[str]:
    medians = {(timing.job, timing.label): timing.median for timing in timings}
    rows = []
    for timing in sorted(timings, key=lambda timing: (timing.job, timing.label, timing.threads or 0)):
        cells = [timing.job, timing.label, str(timing.threads or "")]
        cells += [f"{timing.median * 1e6:.1f}", f"{timing.p99 * 1e6:.1f}", f"{timing.nbytes / 2**20:.1f}"]
        for peer in (EAGER_PEER, GRAPH_PEER):
            peer_median = medians.get((timing.job, peer))
            cells.append(f"{peer_median / timing.median:.2f}" if peer_median else "")
        rows.append(cells)
    headings = ["Job", "Runs on", "Threads", "Median µs", "p99 µs", "MiB"]
    return table([*headings, f"× {EAGER_PEER}", f"× {GRAPH_PEER}"], rows)


def training_table(runs: list[Training]) -> list[str]:
    rows = [[run.label, f"{run.seconds:.2f}", f"{run.success:.0%}"] for run in runs]
    return table(["FetchReach on", "Seconds of training", "Success"], rows)


def emulation_table(runs: list[Emulation]) -> list[str]:
    rows = [[run.label, run.cartridge, f"{run.consoles:,}", f"{run.frames_a_second:,.0f}"] for run in runs]
    return table(["Atari on", "Cartridge", "Consoles", "Frames a second"], rows)


class Report:
    """gpu.md, written again after every step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._outcomes: list[Outcome] = []
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RECORDS).write_bytes(b"")

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        (self.folder / "gpu.md").write_text(self.text(), encoding="utf-8")

    def is_all_ok(self) -> bool:
        return all(outcome.result == "ok" for outcome in self._outcomes)

    def _records(self, kind: type) -> list[Any]:
        records = []
        for line in (self.folder / RECORDS).read_text(encoding="utf-8").splitlines():
            fields = json.loads(line)
            if fields.pop("kind") == kind.__name__:
                records.append(kind(**fields))
        return records

    def _notes(self) -> list[str]:
        notes = []
        for outcome in self._outcomes:
            for test in re.findall(r"(?m)^(tests/\S+::.+?) (?:FAILED|ERROR)\b", outcome.output):
                notes.append(f"- Failed: `{test}`")
        if any(outcome.result == "out of time" for outcome in self._outcomes):
            notes.append("- A step hung, or needed longer. Its log shows which; `--minutes` gives more time.")
        for package, left_out in OPTIONAL.items():
            if not find_spec(package):
                notes.append(f"- `{package}` is not installed, which leaves out {left_out}.")
        return notes

    def text(self) -> str:
        runs = self._records(Training)
        emulations = self._records(Emulation)
        sections = [
            [gpu.description for gpu in self._records(Gpu)],
            outcome_table(self._outcomes),
            self._notes(),
            timing_table(self._records(Timing)),
            training_table(runs) if runs else [],
            emulation_table(emulations) if emulations else [],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"

    def plot(self) -> None:
        from matplotlib.figure import Figure

        timings = self._records(Timing)
        if not timings:
            return
        jobs = sorted({timing.job for timing in timings})
        labels = sorted({timing.label for timing in timings})
        figure = Figure(figsize=(5 * len(jobs), 5), layout="constrained")
        (panels,) = figure.subplots(1, len(jobs), sharey=True, squeeze=False)
        for axes, job in zip(panels, jobs, strict=True):
            plot_job(axes, [timing for timing in timings if timing.job == job], labels)
            axes.set_title(job)
        panels[0].invert_yaxis()
        panels[0].legend()
        (gpu,) = self._records(Gpu)
        figure.suptitle(gpu.description.partition(",")[0])
        figure.savefig(self.folder / "gpu.png", dpi=100)


def plot_job(axes: Any, timings: list[Timing], labels: list[str]) -> None:
    """A row for each label, in which the block sizes lie side by side."""
    offsets = {64: -0.225, 128: -0.075, 256: 0.075, 512: 0.225, None: 0}
    for colour, (threads, offset) in enumerate(offsets.items()):
        chosen = [timing for timing in timings if timing.threads == threads]
        if not chosen:
            continue
        heights = [labels.index(timing.label) + offset for timing in chosen]
        medians = [timing.median * 1e6 for timing in chosen]
        tails = [(timing.p99 - timing.median) * 1e6 for timing in chosen]
        name = f"{threads} threads" if threads else None
        axes.errorbar(medians, heights, xerr=[[0] * len(tails), tails], fmt=f"oC{colour}", label=name)
    axes.set(xscale="log", xlabel="µs: median, with a line to the 99th percentile")
    axes.set_yticks(range(len(labels)), labels)
    axes.grid(alpha=0.3, which="both")
