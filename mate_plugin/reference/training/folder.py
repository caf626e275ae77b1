"""The files of a run."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...files import atomic_write
from ..settings import Settings, StagePlan
from . import checkpoints

Listing = dict[str, int]  # each file's time of change


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._settings = self.path / "settings.json"
        self._metrics = self.path / "metrics.jsonl"

    def is_run(self) -> bool:
        """A settings.json alone does not say so: the name is common."""
        try:
            return json.loads(self._settings.read_bytes()).keys() >= {"stages", "data_checksum"}
        except (OSError, ValueError, AttributeError):
            return False

    def inspect(self, resume: bool) -> Listing:
        """What the folder holds, if training may write to it. It changes nothing."""
        found = self._listing()
        if found and not self.is_run():
            raise ValueError(
                f"{self.path} holds other files than a run, such as {min(found)}, or its "
                "settings.json is damaged. Choose a new or empty --out."
            )
        if not resume and found.keys() - {self._settings.name}:  # all that a failed start leaves
            raise ValueError(f"{self.path} holds a run. Pass --resume, or choose another --out.")
        return found

    @contextmanager
    def claimed(self, inspected: Listing) -> Iterator[None]:
        """Hold the folder for one training process. A killed process lets go by itself."""
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        busy = ValueError(f"Another process is training in {self.path}.")
        try:
            lock = FileLock(self.path / ".training.lock").acquire(timeout=0)
        except Timeout:
            raise busy from None
        with lock:
            if self._listing() != inspected:
                raise busy
            for left_by_a_kill in self.path.glob(".*-*.pt.*.partial"):
                left_by_a_kill.unlink()
            yield

    def _listing(self) -> Listing:
        return {path.name: path.lstat().st_mtime_ns for path in self.path.glob("[!.]*")}

    def write_plan(self, settings: Settings, stages: list[StagePlan], data_checksum: int) -> None:
        plan = {"settings": asdict(settings), "stages": [asdict(stage) for stage in stages]}
        _write_json(self._settings, plan | {"data_checksum": data_checksum})

    def plan(self) -> tuple[Settings, list[StagePlan]]:
        """The stages are stored too, so that a later version's recipes cannot change a run."""
        if not self.is_run():
            raise ValueError(f"{self.path} is not a run, or its settings.json is damaged.")
        plan = _read_json(self._settings)
        return Settings(**plan["settings"]), [StagePlan(**stage) for stage in plan["stages"]]

    def data_checksum(self) -> int:
        return _read_json(self._settings)["data_checksum"]

    def require_data(self, checksum: int) -> None:
        if checksum != self.data_checksum():
            raise ValueError(
                f"{self.path} was started on other images or labels than --data holds. Restore "
                "them, or pass the run as --init, with a new --out."
            )

    def checkpoint(self, stage: str, kind: str) -> Path:
        return self.path / f"{stage}-{kind}.pt"

    def latest(self, stage: str) -> dict[str, Any] | None:
        path = self.checkpoint(stage, "latest")
        return checkpoints.load(path) if path.exists() else None

    def stages_left(self, stages: list[StagePlan]) -> list[StagePlan]:
        """From the last stage that has a checkpoint, or from the next if that one has ended."""
        for index, stage in reversed(list(enumerate(stages))):
            latest, path = self.latest(stage.name), self.checkpoint(stage.name, "best")
            best = checkpoints.load(path)["step"] if path.exists() else None
            if latest and latest["best"] >= 0 and latest.get("best_step") != latest["step"]:
                if best is None:
                    raise ValueError(
                        f"{path} is missing. Put it back, or copy {stage.name}-latest.pt to that "
                        "name to make do with the latest weights."
                    )
                return stages[index + (latest["step"] == stage.steps) :]
            if latest:
                return stages[index + (latest["step"] == best == stage.steps) :]
            if best is None:
                continue
            if max(best, self._logged(stage.name)) == stage.steps:
                return stages[index + 1 :]
            if best:
                raise ValueError(
                    f"{self.checkpoint(stage.name, 'latest')} is missing, and starting the stage "
                    f"again would overwrite {path.name}. Put it back, or move {path.name} away."
                )
            return stages[index:]
        return stages

    def steps_done(self, stage: StagePlan) -> int | None:
        """By the metrics, or else by the latest checkpoint. None if neither can tell."""
        if self._logged(stage.name) == stage.steps:
            return stage.steps
        with suppress(ValueError):
            if latest := self.latest(stage.name):
                return latest["step"]
        return self._logged(stage.name) or None

    def _logged(self, stage: str) -> int:
        return max((row["step"] for row in self.metrics() if row["stage"] == stage), default=0)

    def log(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            with self._metrics.open("ab") as file:
                file.writelines(map(_line, rows))
                file.flush()
                os.fsync(file.fileno())

    def rewind_metrics(self, stage: str, step: int) -> None:
        """Drop what the stage logged after the checkpoint that it resumes from."""
        if self._metrics.exists():
            rows = [r for r in self.metrics() if r["stage"] != stage or r["step"] <= step > 0]
            with atomic_write(self._metrics) as file:
                file.writelines(map(_line, rows))

    def metrics(self) -> list[dict[str, Any]]:
        """The rows that are whole. No result depends on them."""
        rows = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            with suppress(ValueError, AttributeError):
                if (row := json.loads(line)).keys() >= {"stage", "step"}:
                    rows.append(row)
        return rows

    def add_result(self, key: dict[str, Any], result: dict[str, Any]) -> None:
        """Record a score, in place of an earlier one of the same model on the same episodes."""
        from filelock import FileLock

        path = self.path / "results.json"
        with FileLock(self.path / ".results.lock"):
            results = _read_json(path)["results"] if path.exists() else []
            results = [old for old in results if any(old.get(k, False) != key[k] for k in key)]
            _write_json(path, {"results": [*results, key | result]})


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    contents = {"format_version": checkpoints.FORMAT_VERSION, **contents}
    with atomic_write(path) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise ValueError(f"{path} was not written by mate-plugin.")
    checkpoints.check_version(path, contents)
    return contents
