"""The FSDP2 example, under torchrun on loopback."""

import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from gloo_pool import LOOPBACK, TIMEOUT_SECONDS

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fsdp2.py"


def torchrun(ranks, *arguments):
    """The count of steps and the loss with which the example ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launcher.split(), EXAMPLE, *arguments]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0
    steps, loss = re.search(r"after (\d+) steps: loss (\S+)", output).groups()
    return int(steps), float(loss)


def test_it_learns_on_two_ranks_and_resumes_on_one(tmp_path):
    steps, loss = torchrun(2, "--steps", "15", "--checkpoint", tmp_path / "run")
    assert steps == 15 and loss < math.log(97) / 4
    steps, later = torchrun(1, "--steps", "3", "--checkpoint", tmp_path / "run")
    assert steps == 18 and later < loss
