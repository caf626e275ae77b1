import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="needs torch's Python backend",
)
def test_the_library_on_a_stand_in_accelerator():
    script = Path(__file__).with_name("on_a_second_device.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", script], check=True)
