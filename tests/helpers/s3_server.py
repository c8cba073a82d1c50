"""A real S3 server, SeaweedFS, on local ports."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import fsspec
import pytest
import s3fs

from hvdtrain.formats.storage import locations
from tests.helpers.jobs import wait_until

KEY, SECRET, BUCKET = "test-key", "test-secret", "data"


def forget_clients():
    """They keep the credentials with which they were made."""
    locations.remote.cache_clear()
    s3fs.S3FileSystem.clear_instance_cache()


def _free_ports(names):
    with ExitStack() as held:
        return {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }


def _command(folder, ports):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "10MiB",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    return ["weed", f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in options.items())]


def _point_clients_at(port, folder, patch):
    """Whatever this user's own settings say, nothing but the local server is asked."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    patch.delitem(fsspec.config.conf, "s3", raising=False)
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": str(folder / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        patch.setenv(name, value)
    forget_clients()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def s3_server(folder):
    """Yields a client, with an empty bucket. The environment leads other clients there."""
    ports = _free_ports(
        f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    )
    log = folder / "log"
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        _point_clients_at(ports["s3.port"], folder, patch)
        server = subprocess.Popen(
            _command(folder, ports), cwd=folder, stdout=output, stderr=subprocess.STDOUT
        )

        def is_ready():
            assert server.poll() is None, log.read_text()
            return _listens(ports["s3.port"])

        try:
            wait_until(is_ready, 90, log.read_text)
            client = s3fs.S3FileSystem(use_listings_cache=False)
            client.mkdir(BUCKET)
            yield client
        finally:
            server.kill()
            server.wait(30)
            forget_clients()
