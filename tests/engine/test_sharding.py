import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).with_name("sharded_run.py")


def start(*arguments, devices=1):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def answers(*processes):
    try:
        printed = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.fixture(scope="module")
def alone():
    return answers(start())[0]


def assert_half_of(alone, split):
    assert (alone["shard"], split["shard"]) == ([64, 4], [32, 4])
    assert split["loss"] == pytest.approx(alone["loss"], rel=1e-9)
    np.testing.assert_allclose(split["w"], alone["w"], atol=1e-9)


def test_two_devices_match_one(alone):
    assert_half_of(alone, answers(start(devices=2))[0])


def test_two_processes_match_one(alone, free_port):
    for split in answers(start(free_port, 0), start(free_port, 1)):
        assert_half_of(alone, split)
