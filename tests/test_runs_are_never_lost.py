import errno
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import time

import pytest
import tiny_data
import torch
from torch.testing import assert_close

from mate_plugin.reference.cli import main
from mate_plugin.reference.training import checkpoints
from mate_plugin.reference.training.folder import RunFolder

SMALL = "--way 2 --shot 1 --query 1 --episodes 2 --val-episodes 2 --val-shot 1 --val-query 1"


def arguments(data, out, extra):
    return ["train", "--data", str(data), "--out", str(out), *SMALL.split(), *extra.split()]


def command(*args):
    return [sys.executable, "-m", "mate_plugin", *arguments(*args)]


def state(out, stage="final"):
    latest = checkpoints.load(out / f"{stage}-latest.pt")
    best = checkpoints.load(out / f"{stage}-best.pt")
    return latest["embedding"], latest["head"], latest["trainer"]["buffers"], best["embedding"]


def assert_same_run(found, expected):
    assert_close(state(found), state(expected), rtol=0, atol=0)
    assert RunFolder(found).metrics() == RunFolder(expected).metrics()
    assert not list(found.glob(".*.pt.*"))


def kill_once(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)
    process.kill()
    process.wait()


def test_real_kills_resume_to_the_same_weights(data, tmp_path):
    options = "--backbone resnet12 --recipe paper --steps 4 --save-every 0 --resume"
    main(arguments(data, tmp_path / "whole", options))
    out = tmp_path / "killed"
    for moment in (
        "baseline-latest.pt",
        ".baseline-best.pt.*",
        "final-latest.pt",
        ".final-latest.pt.*",
    ):
        process = subprocess.Popen(command(data, out, options))
        kill_once(process, lambda moment=moment: any(out.glob(moment)))
    assert checkpoints.load(out / "final-latest.pt")["step"] < 4
    main(["train", "--out", str(out), "--resume"])
    assert_same_run(out, tmp_path / "whole")
    assert state(out)[2]["net.layer4.0.drop.calls"] == 3 * 4


def test_a_file_that_cannot_grow_stops_the_run_cleanly(data, tmp_path):
    options = "--backbone conv4 --steps 3 --save-every 0 --resume"
    main(arguments(data, tmp_path / "whole", options))
    limit = (tmp_path / "whole" / "final-latest.pt").stat().st_size - 10_000
    result = subprocess.run(
        command(data, tmp_path / "full", options),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and result.stderr.strip().endswith("File too large")
    main(arguments(data, tmp_path / "full", options))
    assert_same_run(tmp_path / "full", tmp_path / "whole")


@pytest.mark.parametrize("variant", ["mate", "blind"])
def test_a_full_disk_at_every_write_loses_nothing(data, tmp_path, monkeypatch, variant):
    options = (
        f"--backbone conv4 --recipe paper --variant {variant} --steps 2 --save-every 0 --resume"
    )
    sync, writes = os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda file: writes.append(sync(file)))
    main(arguments(data, tmp_path / "whole", options))
    for failing in range(len(writes)):
        countdown = iter(range(failing, -100, -1))

        def sync_or_fail(file, countdown=countdown):
            if next(countdown) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", sync_or_fail)
        try:
            main(arguments(data, tmp_path / str(failing), options))
        except SystemExit as stop:
            assert "No space left" in str(stop)
        main(arguments(data, tmp_path / str(failing), options))
        assert_same_run(tmp_path / str(failing), tmp_path / "whole")


def test_a_run_never_overwrites_another(data, tmp_path):
    options = "--backbone conv4 --variant baseline --steps 1"
    main(arguments(data, tmp_path / "run", options))
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("[!.]*")}
    for out, extra, message in [
        (tmp_path / "run", "", "holds a run"),
        (tmp_path / "run", "--resume --seed 1", "was started with --seed 0"),
        (tmp_path, "--resume", "holds other files"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(arguments(data, out, f"{options} {extra}"))
    with (
        (folder := RunFolder(tmp_path / "run")).claimed(folder.inspect(True)),
        pytest.raises(SystemExit, match="Another process"),
    ):
        main(arguments(data, tmp_path / "run", f"{options} --resume"))
    assert before == {path: path.read_bytes() for path in before}


def test_an_unfinished_run_says_so_and_resumes_only_on_its_own_data(data, tmp_path, capsys):
    out, options = tmp_path / "run", "--backbone conv4 --variant baseline --steps 1 --resume"
    main(arguments(data, out, options))
    plan = json.loads((out / "settings.json").read_text())
    plan["stages"][0]["steps"] = 2
    (out / "settings.json").write_text(json.dumps(plan))
    main(["evaluate", str(out), "--episodes", "2"])
    assert "unfinished: 1 of 2 steps" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="other images"):
        main(arguments(tiny_data.write(tmp_path / "other", seed=1), out, options))
    main(arguments(shutil.copytree(data, tmp_path / "moved"), out, options))
    assert RunFolder(out).metrics()[-1]["step"] == 2


@pytest.mark.parametrize(
    ("native", "options", "precision"),
    [
        (True, "", "bfloat16"),
        (False, "", "float32"),
        (True, "--recipe paper", "float32"),
        (True, "--precision float32", "float32"),
        (True, "--backbone timm/test_resnet --image-size 64", "float32"),
    ],
)
def test_a_run_keeps_its_precision_until_told_otherwise(
    data, tmp_path, monkeypatch, native, options, precision
):
    options = f"--backbone conv4 --variant baseline --steps 1 --resume --device cpu {options}"
    for bfloat16 in (native, not native):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda b=bfloat16: {"avx512_bf16": b})
        main(arguments(data, tmp_path, options))
        assert RunFolder(tmp_path).plan()[0].precision == precision
    plan = json.loads((tmp_path / "settings.json").read_text())
    plan["stages"][0]["steps"] = 2
    (tmp_path / "settings.json").write_text(json.dumps(plan))
    main(arguments(data, tmp_path, f"{options} --precision float16"))
    assert RunFolder(tmp_path).plan()[0].precision == "float16"


def test_a_failed_start_leaves_the_folder_usable(data, tmp_path):
    with pytest.raises(SystemExit, match="Class 'train0' has 24 distinct images"):
        main(arguments(data, tmp_path, "--backbone conv4 --steps 1 --shot 30"))
    main(arguments(data, tmp_path, "--backbone conv4 --steps 1"))
    assert json.loads((tmp_path / "settings.json").read_text())["format_version"] == 2


class Payload:
    def __reduce__(self):
        return (os.getpid, ())


def test_a_checkpoint_from_before_torch_1_6_opens_whole(tmp_path):
    shared = torch.randn(4, 6)
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
    contents = {"views": [shared[1:, ::2], shared.T], "empty": torch.zeros(0, 3), "epoch": 7}
    contents |= {str(kind): (3 * torch.rand(5)).to(kind) for kind in kinds}
    contents |= {"layer": torch.nn.BatchNorm2d(2).state_dict(keep_vars=True)}
    path = tmp_path / "old.pth"
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    found = checkpoints.load(path)
    torch.testing.assert_close(found, contents, rtol=0, atol=0)
    whole = path.read_bytes()
    for length in (0, 10, 300, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is damaged"):
            checkpoints.load(path)


def test_a_checkpoint_from_before_torch_1_6_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": MakesAFolder()}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="could run code"):
        checkpoints.load(tmp_path / "old.pth")
    assert not (tmp_path / "made").exists()


def test_checkpoints_never_run_code_and_state_their_format(tmp_path):
    for contents, message in [
        ({"embedding": Payload()}, "could run code"),
        ({"format_version": 3}, "Upgrade"),
    ]:
        torch.save(contents, tmp_path / "file.pt")
        with pytest.raises(ValueError, match=message):
            checkpoints.load(tmp_path / "file.pt")


def torchrun(data, out, options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    subprocess.run(
        [sys.executable, *launch.split(), *command(data, out, options)[1:]],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )


def test_two_processes_take_the_step_that_accumulation_takes(data, tmp_path):
    options = "--backbone conv4 --steps 2 --device cpu"
    torchrun(data, tmp_path / "two", options)
    main(arguments(data, tmp_path / "one", f"{options} --accumulate 2"))
    two, one = (state(tmp_path / name, "baseline")[0] for name in ("two", "one"))
    learned = [key for key in one if key.endswith(("weight", "bias"))]
    assert_close([two[key] for key in learned], [one[key] for key in learned])
    assert any(v.any() for k, v in state(tmp_path / "two")[0].items() if "output_weight" in k)
