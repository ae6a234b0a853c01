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

import torch
from threadpoolctl import threadpool_limits

# A contender trains when called, and returns a function that gives its test loss, which is not timed.
Contender = Callable[[], Callable[[], float]]

ROUND_SECONDS = 1.0  # a contender is run again while it has used less than this
MOST_ROUNDS = 7
OUT_OF_THE_RACE = 2.0  # a peer so many times slower than the fastest is not run again
SPINNING_SECONDS = 0.5  # a shorter run is repeated, since the last library's idle threads still spin as it starts
WARM_UP_SECONDS = 3.0  # a longer first run counts


@dataclass(frozen=True)
class Options:
    data: Path | None  # a folder of <name>.csv.gz files
    device: torch.device
    seed: int
    threads: tuple[int, ...]


@dataclass(frozen=True)
class Contest:
    ours: Contender
    peers: dict[str, Contender] = field(default_factory=dict)  # one entry for each peer and setting
    floor: Contender | None = None  # one fit with the strength known; first called after `ours` and `beside`
    beside: dict[str, Contender] = field(default_factory=dict)  # other ways of our own, to compare with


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


@dataclass
class Record:
    seconds: float = math.inf
    megabytes: float = math.nan
    loss: float = math.nan
    spent: float = 0.0


def run(contest: Contest, options: Options) -> dict[str, Record]:
    """Records of "ours", "floor" and each peer that is installed."""
    contenders = {
        "ours": contest.ours,
        **contest.peers,
        **contest.beside,
        **({"floor": contest.floor} if contest.floor else {}),
    }
    records = {}
    for name, contender in contenders.items():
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
    return records


def _first_run(contender: Contender, options: Options) -> Record:
    gc.collect()
    on_cuda = options.device.type == "cuda"
    if on_cuda:
        torch.cuda.reset_peak_memory_stats(options.device)
    before = _reset_peak()
    seconds, loss = _timed(contender, options.threads[0], options.device)
    peak = max(_status("VmHWM") - before, torch.cuda.max_memory_allocated(options.device) / 2**20 if on_cuda else 0)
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


def _reset_peak() -> float:
    """Hand freed memory back, restart the kernel's high-water mark, and give the resident megabytes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(key: str) -> float:
    if sys.platform != "linux":
        return math.nan
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


HEADER = (
    "| Case | Seconds | MB | Test loss | Fastest peer | Seconds | MB | Test loss | Speed-up | One fit, seconds |\n"
    "|---|--:|--:|--:|---|--:|--:|--:|--:|--:|"
)


def table_row(name: str, contest: Contest, records: dict[str, Record]) -> str:
    def cells(record: Record) -> list[str]:
        figures = f"{record.seconds:.3g}", f"{record.megabytes:.0f}", f"{record.loss:.4g}"
        return ["" if figure == "nan" else figure for figure in figures]

    ours = records["ours"]
    peers = {peer: record for peer, record in records.items() if peer in contest.peers}
    row = [name, *cells(ours)]
    if peers:
        fastest = min(peers, key=lambda peer: peers[peer].seconds)
        row += [fastest, *cells(peers[fastest]), f"{peers[fastest].seconds / ours.seconds:.1f}x"]
    else:
        row += [""] * 5
    row.append(f"{records['floor'].seconds:.3g}" if "floor" in records else "")
    row[0] += "".join(f" ({ours.seconds / records[way].seconds:.2f} of {way})" for way in contest.beside)
    return f"| {' | '.join(row)} |"
