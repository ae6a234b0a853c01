"""Time torchreg beside its peers: warmed up, interleaved, and each at its best thread count."""

import ctypes
import gc
import math
import re
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from threadpoolctl import threadpool_limits

# A contender trains when called, and returns a function that gives its test loss, which is not timed.
Contender = Callable[[], Callable[[], float]]

ROUND_SECONDS = 0.5  # a contender is run again while it has used less than this
MOST_ROUNDS = 7
OUT_OF_THE_RACE = 1.5  # a peer so many times slower than the fastest is not run again
SPINNING_SECONDS = 0.25  # a shorter run is repeated, since the last library's idle threads still spin as it starts
WARM_UP_SECONDS = 1.0  # a longer first run counts


@dataclass(frozen=True)
class Options:
    data: Path | None  # the folder of real data sets
    device: torch.device
    seed: int
    threads: tuple[int, ...]
    alone: bool = False  # time only torchreg's tuned fit


@dataclass(frozen=True)
class Contest:
    ours: Contender
    peers: dict[str, Contender] = field(default_factory=dict)  # one entry for each peer and setting
    floor: Contender | None = None  # one fit with the strength known; first called after `ours` and `beside`
    beside: dict[str, Contender] = field(default_factory=dict)  # other ways of our own, to compare with
    untuned: Contender | None = None  # a peer at its default strength, run once for its loss


@dataclass(frozen=True)
class SelfTimed:
    """What a contender returns if it did its work in another process."""

    seconds: float
    loss: Callable[[], float]

    def __call__(self) -> float:
        return self.loss()


@dataclass(frozen=True)
class Case:
    name: str
    size: str  # "small", "usual" or "large"
    build: Callable[[], Contest]
    job: str = ""  # its line of the summary; only real data has one


@dataclass
class Record:
    seconds: float = math.inf
    megabytes: float = math.nan
    loss: float = math.nan
    spent: float = 0.0


def run(contest: Contest, options: Options) -> dict[str, Record]:
    """Records of "ours", "floor", "untuned" and each peer that is installed."""
    contenders = {
        "ours": contest.ours,
        **contest.peers,
        **contest.beside,
        **({"floor": contest.floor} if contest.floor else {}),
    }
    records = {}
    for name, contender in [("ours", contest.ours)] if options.alone else contenders.items():
        try:
            records[name] = _first_run(contender, options)
            if records[name].seconds < WARM_UP_SECONDS:  # its memory was mostly that of loading code
                records[name] = _first_run(contender, options)
        except (ImportError, FileNotFoundError) as error:
            if name == "ours":
                raise
            print(f"left out {name}: {error}", file=sys.stderr)
    for turn in range(MOST_ROUNDS):
        fastest = min((records[name].seconds for name in contest.peers if name in records), default=math.inf)
        for name, record in records.items():
            if name in contest.peers and record.seconds > OUT_OF_THE_RACE * fastest:
                continue
            for threads in options.threads if record.spent < ROUND_SECONDS or not turn else ():
                if threads == options.threads[0] and record.seconds > WARM_UP_SECONDS:
                    continue
                for _ in range(3 if record.seconds < SPINNING_SECONDS else 1):
                    seconds, _ = _timed(contenders[name], threads, options.device)
                    record.seconds, record.spent = min(record.seconds, seconds), record.spent + seconds
    if contest.untuned and not options.alone:
        records["untuned"] = _first_run(contest.untuned, options)
    return records


def _first_run(contender: Contender, options: Options) -> Record:
    gc.collect()
    on_cuda = options.device.type == "cuda"
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(options.device)
    before = reset_peak()
    seconds, loss = _timed(contender, options.threads[0], options.device)
    peak = max(
        memory_status("VmHWM") - before, torch.cuda.max_memory_allocated(options.device) / 2**20 if on_cuda else 0
    )
    return Record(seconds, math.nan if isinstance(loss, SelfTimed) else peak, float(loss()))


def _timed(contender: Contender, threads: int, device: torch.device) -> tuple[float, Callable[[], float]]:
    torch.set_num_threads(threads)
    with threadpool_limits(threads), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        started = time.perf_counter()
        loss = contender()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return loss.seconds if isinstance(loss, SelfTimed) else time.perf_counter() - started, loss


def reset_peak() -> float:
    """Hand freed memory back, restart the kernel's high-water mark, and give the resident megabytes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return memory_status("VmRSS")


def memory_status(key: str) -> float:
    if sys.platform != "linux":
        return math.nan
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


HEADER = (
    "| Case | Seconds | MB | Test loss | Fastest peer | Seconds | MB | Test loss | Speed-up | Untuned loss "
    "| One fit, seconds |\n|---|--:|--:|--:|---|--:|--:|--:|--:|--:|--:|"
)
SUMMARY_HEADER = (
    "| Job | Real cases | Speed-up | Worst | Test loss over the peer's | Worst | Untuned loss over the peer's |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)


class Ratios(NamedTuple):
    """Of one case, against its fastest peer."""

    speed_up: float
    loss: float
    untuned_loss: float


def fastest_peer(contest: Contest, records: dict[str, Record]) -> str | None:
    return min(
        (peer for peer in contest.peers if peer in records), key=lambda peer: records[peer].seconds, default=None
    )


def ratios(contest: Contest, records: dict[str, Record]) -> Ratios | None:
    if (fastest := fastest_peer(contest, records)) is None:
        return None
    ours, peer, untuned = records["ours"], records[fastest], records.get("untuned", Record())
    return Ratios(peer.seconds / ours.seconds, ours.loss / peer.loss, untuned.loss / peer.loss)


def summary_row(job: str, cases: list[Ratios]) -> str:
    """Geometric means, with the worst case beside each of ours."""
    speed_ups, losses, untuned = zip(*cases, strict=True)
    return (
        f"| {job} | {len(cases)} | {geometric_mean(speed_ups):.1f}x | {min(speed_ups):.1f}x "
        f"| {geometric_mean(losses):.3f} | {max(losses):.3f} | {geometric_mean(untuned):.2f} |"
    ).replace(" nan ", " ")


def table_row(name: str, contest: Contest, records: dict[str, Record]) -> str:
    def cells(record: Record) -> list[str]:
        figures = f"{record.seconds:.3g}", f"{record.megabytes:.0f}", f"{record.loss:.4g}"
        return ["" if figure == "nan" else figure for figure in figures]

    ours = records["ours"]
    row = [name, *cells(ours)]
    if fastest := fastest_peer(contest, records):
        row += [fastest, *cells(records[fastest]), f"{records[fastest].seconds / ours.seconds:.1f}x"]
    else:
        row += [""] * 5
    row.append(cells(records.get("untuned", Record()))[2])
    row.append(f"{records['floor'].seconds:.3g}" if "floor" in records else "")
    ways = [way for way in contest.beside if way in records]
    row[0] += "".join(f" ({ours.seconds / records[way].seconds:.2f} of {way})" for way in ways)
    return f"| {' | '.join(row)} |"
