"""Two hosts on one machine: network namespaces joined by a virtual cable. Needs root and iproute2."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.cluster.placement import mpirun_command

ADDRESSES = {"a": "10.99.0.1", "b": "10.99.0.2"}


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@dataclass
class TwoHosts:
    prefix: str
    scripts: Path

    def mpirun(self, ranks_on_a: int, ranks_on_b: int) -> list[str]:
        """The start of a command that runs ranks on host-a and host-b."""
        return [
            str(self.scripts / "a"),
            *mpirun_command(ranks_on_a + ranks_on_b),
            *("-H", f"{ADDRESSES['a']}:{ranks_on_a},{ADDRESSES['b']}:{ranks_on_b}"),
            *("--mca", "plm_rsh_agent", str(self.scripts / "remote"), "--mca", "btl", "tcp,vader,self"),
        ]

    def set_link(self, is_up: bool) -> None:
        _run(f"ip -n {self.prefix}b link set cable {'up' if is_up else 'down'}")

    def limit_rate(self, megabits: int) -> None:
        # A smaller burst has the kernel cut TCP's large segments up, at a cost that a network card spares it.
        for host in ADDRESSES:
            _run(
                f"tc -n {self.prefix}{host} qdisc replace dev cable root tbf rate {megabits}mbit "
                f"burst 256kb latency 100ms"
            )


@contextmanager
def two_hosts() -> Iterator[TwoHosts]:
    prefix = f"hvdtrain{os.getpid()}"
    with ExitStack() as cleanup:
        scripts = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for host in ADDRESSES:
            _run(f"ip netns add {prefix}{host}")
            cleanup.callback(_run, f"ip netns delete {prefix}{host}")
            named = f"""unshare --uts sh -c 'hostname host-{host} && exec "$@"' - "$@\""""
            (scripts / host).write_text(f"#!/bin/sh\nexec ip netns exec {prefix}{host} {named}\n")
        # Stands in for ssh.
        (scripts / "remote").write_text(f'#!/bin/sh\nshift\nexec {scripts}/b sh -c "$*"\n')
        for script in scripts.iterdir():
            script.chmod(0o755)
        _run(f"ip -n {prefix}a link add cable type veth peer name cable netns {prefix}b")
        for host, address in ADDRESSES.items():
            for change in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                _run(f"ip -n {prefix}{host} {change}")
        yield TwoHosts(prefix, scripts)
