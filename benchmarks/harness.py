"""Starting contenders in turns, and printing what they measured."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).parents[1]


def _free_ports(count: int) -> str:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return " ".join(str(server.getsockname()[1]) for server in servers)


def run_program(
    launcher: Sequence[str],
    module: str,
    arguments: Sequence[str],
    python: str = sys.executable,
    **settings: Any,
) -> Any:
    """Run `python -m module OUTPUT ARGUMENT...` and return the JSON that it writes to OUTPUT."""
    ranks = int(launcher[launcher.index("-np") + 1]) if launcher else 1
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.json")
        extra = {"BENCHMARK_SETTINGS": json.dumps(settings), "BENCHMARK_PORTS": _free_ports(ranks)}
        done = subprocess.run(
            [*launcher, python, "-m", module, str(output), *arguments],
            cwd=ROOT,
            env=os.environ | extra | {"HVDTRAIN_CACHE": scratch},
            capture_output=True,
            text=True,
            timeout=1200,
        )
        if not output.exists():
            sys.exit(f"{module} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return json.loads(output.read_text())


def in_turns(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender's result in each round. Taking turns spreads the machine's moods over all of them."""
    found: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            found[name].append(contenders[name]())
            print(f"round {number + 1}, {name}: {found[name][-1]}", file=sys.stderr, flush=True)
    return found


def with_spread(values: Sequence[float]) -> str:
    """The median, and half the range as a share of it."""
    median = statistics.median(values)
    text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return f"{text} ±{(max(values) - min(values)) / 2 / median:.0%}" if median and len(values) > 1 else text


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)) + "\n")
