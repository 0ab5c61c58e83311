"""Run contenders in turn, measure all their processes, and print ratios with their spread."""

import contextlib
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from imtrain.data.readers.folders import walk_images

ROOT = Path(__file__).resolve().parent.parent
TRAIN = [sys.executable, str(ROOT / "train.py")]


class Finished(NamedTuple):
    seconds: float
    peak_mb: float
    """Proportional set size of the whole process tree, so shared pages count once. Zero unless asked for."""
    output: str


def process_tree(pid: int | None = None) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds() -> float:
    """Of this process and its live children."""
    return sum(sum(process.cpu_times()[:2]) for process in process_tree())


def memory_bytes(pid: int | None = None) -> int:
    """Of a process and its live children. Shared pages count once."""
    return sum(process.memory_full_info().pss for process in process_tree(pid))


def run(
    command: Sequence[object],
    watch_memory: bool = False,
    env: dict[str, str] | None = None,
    until: threading.Event | None = None,
) -> Finished:
    """The command is ended early once `until` is set."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        words = list(map(str, command))
        process = subprocess.Popen(words, stdout=output, stderr=output, env=os.environ | (env or {}))
        while (watch_memory or until) and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                if watch_memory:
                    peak = max(peak, memory_bytes(process.pid))
                if until and until.is_set():
                    for each in process_tree(process.pid):
                        each.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        process.wait()
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if process.returncode and not (until and until.is_set()):
        raise SystemExit(f"{' '.join(words)} failed:\n{text[-3000:]}")
    return Finished(seconds, peak / 1e6, text)


def last_logged_throughput(run_folder: Path) -> float:
    return float(list(csv.DictReader((run_folder / "log.csv").read_text().splitlines()))[-1]["images_per_s"])


def spread(values: Sequence[float], digits: str = ",.0f") -> str:
    return f"{statistics.median(values):{digits}} ({min(values):{digits}} to {max(values):{digits}})"


def compare(title: str, contenders: dict[str, Callable[[], dict[str, float]]], repeats: int, peer: str = "") -> None:
    """Each contender returns figures by name. Ratios are taken per round: each over `peer`, or the first over each."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(repeats)]
    first = next(iter(contenders))
    print(f"\n{title}: median (range) of {repeats}")
    for figure in rounds[0][first]:
        for name in (name for name in contenders if figure in rounds[0][name]):
            values = [results[name][figure] for results in rounds]
            line = f"  {figure:22} {name:24} {spread(values, ',.0f' if min(values) >= 100 else '.3g')}"
            above, below = (name, peer) if peer else (first, name)
            if above != below and all(results[below].get(figure) for results in rounds):
                line += f"   {above} / {below}: {spread([r[above][figure] / r[below][figure] for r in rounds], '.2f')}"
            print(line, flush=True)


def linked_data_set(images: Path, out: Path, train: int, val: int, classes: int = 10) -> Path:
    """Class folders of that many symbolic links, going round the images below `images`.

    The two splits share no image, since imtrain would leave such images out of training.
    """
    files = walk_images(str(images), f"{images.resolve()}/", [])
    kept_for_val = max(classes, len(files) // 10) if len(files) >= 2 * classes else len(files) // 2
    for split, count, own in (("train", train, files[kept_for_val:]), ("val", val, files[:kept_for_val])):
        for number in range(count):
            file, label = own[number % len(own)], number % len(own) % classes
            link = out / split / f"class{label}" / f"{number}{Path(file).suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return out


def command_seconds(*command: object) -> dict[str, float]:
    """`{out}` in a word stands for an empty folder."""
    with tempfile.TemporaryDirectory() as out:
        return {"seconds": run([str(word).replace("{out}", out) for word in command]).seconds}
