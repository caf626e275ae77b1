"""The files of a run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..files import atomic_write
from . import checkpoints
from .settings import Settings, Stage


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._settings = self.path / "settings.json"
        self._metrics = self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return self._settings.exists()

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder for one training process. A killed process lets go by itself."""
        from filelock import FileLock, Timeout

        if any(self.path.glob("*.pt")) and not resume:
            raise ValueError(f"{self.path} holds a run. Pass --resume, or choose another --out.")
        if not self.exists() and any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise ValueError(f"{self.path} holds other files. Choose a new or empty --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".training.lock").acquire(timeout=0)
        except Timeout:
            raise ValueError(f"Another process is training in {self.path}.") from None
        with lock:
            if not resume:  # a start that failed before its first checkpoint leaves only these
                for path in (self._metrics, self._settings):
                    path.unlink(missing_ok=True)
            for left_by_a_kill in self.path.glob(".*.pt.*.partial"):
                left_by_a_kill.unlink()
            yield

    def write_plan(self, settings: Settings, stages: list[Stage], data_checksum: int) -> None:
        if self.exists() and _read_json(self._settings)["data_checksum"] != data_checksum:
            raise ValueError(
                f"{self.path} was started on other images or labels than --data holds."
            )
        plan = {"settings": asdict(settings), "stages": [asdict(stage) for stage in stages]}
        _write_json(self._settings, plan | {"data_checksum": data_checksum})

    def plan(self) -> tuple[Settings, list[Stage]]:
        """The stages are stored too, so that a later version's recipes cannot change a run."""
        if not self.exists():
            raise ValueError(f"{self.path} is not a run: it has no settings.json.")
        plan = _read_json(self._settings)
        return Settings(**plan["settings"]), [Stage(**stage) for stage in plan["stages"]]

    def checkpoint(self, stage: str, kind: str) -> Path:
        return self.path / f"{stage}-{kind}.pt"

    def log(self, rows: list[dict[str, Any]]) -> int:
        """Append to the metrics, and return their length in bytes."""
        with self._metrics.open("ab") as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()

    def rewind_metrics(self, length: int) -> None:
        """Drop what was logged after the checkpoint that a run resumes from."""
        if self._metrics.exists() and self._metrics.stat().st_size > length:
            os.truncate(self._metrics, length)

    def metrics(self) -> list[dict[str, Any]]:
        whole_lines = self._metrics.read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]

    def add_result(self, key: dict[str, Any], result: dict[str, Any]) -> None:
        """Record a score, in place of an earlier one of the same model on the same episodes."""
        from filelock import FileLock

        path = self.path / "results.json"
        with FileLock(self.path / ".results.lock"):
            results = _read_json(path)["results"] if path.exists() else []
            results = [old for old in results if not key.items() <= old.items()]
            _write_json(path, {"results": [*results, key | result]})


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    contents = {"format_version": checkpoints.FORMAT_VERSION, **contents}
    with atomic_write(path) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    checkpoints.check_version(path, contents)
    return contents
