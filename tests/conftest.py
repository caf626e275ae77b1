import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_data
import torch

ROOT = Path(__file__).parents[1]

# Test processes run side by side, and the subprocesses that they start must repeat exactly.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["MATE_PLUGIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny_data.write(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """Runs Python on the code that released format 1, from the repository's history."""
    folder = tmp_path_factory.mktemp("format_1")
    archive = subprocess.run(
        ["git", "archive", "0e9ee73", "mate_plugin"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return lambda *words: subprocess.run([sys.executable, *map(str, words)], cwd=folder, check=True)
