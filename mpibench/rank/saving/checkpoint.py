"""Saves all that a run needs in order to go on, so that the same command resumes it."""

import hashlib
import json
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from mpibench.backends import Trainer
from mpibench.base.user_files import user_path
from mpibench.base.whole_files import replace_whole
from mpibench.config.roles import IDENTIFIES_RUN
from mpibench.config.settings import Settings, settings_with
from mpibench.errors import BadInput, MpibenchError
from mpibench.rank.saving.other_checkpoints import Request, refuse_to_start_again
from mpibench.rank.saving.shard_stream import ShardStream
from mpibench.rank.training.loop import Evaluation
from mpibench.results.destination import check_folder, lock
from mpibench.runtime.world import World
from mpibench.workload.model_file import ModelFile

_VERSION = 1
_UNREADABLE = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
_SHARDS = "shards"  # the bytes of each shard in turn


@dataclass(frozen=True)
class History:
    """What earlier launches of a run have done."""

    result: str | None
    started: str
    process_seconds: float
    warmup: list[tuple[int, int]]  # each stretch's first step, and the one after its last
    evaluations: list[Evaluation]
    gpu_defaults: bool = False  # the first release had none, and its runs must go on as they began
    fingerprints: dict[str, str] = field(default_factory=dict)  # by what they are of
    gradient_norms: list[tuple[float, ...]] = field(default_factory=list)
    earlier_rule: bool = True  # the linear rule was the default when the run began
    gpu_memory_bytes: int | None = None  # for which the default batch size was chosen, if it was


class Checkpoint:
    """One file, named after the request. Only rank 0 touches it, so nodes need no shared file system."""

    def __init__(self, settings: Settings, model: ModelFile, world: World) -> None:
        """Not collective; `history` is known to rank 0 alone until `restore`."""
        asked = {name: getattr(settings, name) for name in settings_with(IDENTIFIES_RUN)}
        asked["output"] = str(user_path(settings.output).absolute())
        changed = {name: value for name, value in asked.items() if value != getattr(Settings(), name)}
        digest = hashlib.sha256(json.dumps([changed, world.size, model.digest], sort_keys=True).encode())
        folder = user_path(settings.checkpoint or "").absolute()
        self.path, self._world = folder / f"n{world.size}-{digest.hexdigest()[:12]}.checkpoint", world
        self.weights_path = folder / f"weights-{self.path.stem}.npz"
        request = asked | {"ranks": world.size, "model": model.name, "model_file": model.digest}
        self._request = json.loads(json.dumps(request))  # as it will be read back
        self.history: History | None = None
        if world.rank:
            return
        check_folder(folder, "--checkpoint")
        if not self.path.exists():
            for other in sorted(folder.glob("n*-*.checkpoint")):
                refuse_to_start_again(other, _request_of(other), self._request)
        self._lock = lock(self.path.with_suffix(".lock"))
        if not self._lock:
            raise BadInput(
                f"the same run is already using {self.path}. Give this one another --seed or --output."
            )
        if self.path.exists():
            about = json.loads(self._read("about")[0].tobytes())
            if about["version"] > _VERSION:
                raise BadInput(f"{self.path} is from a newer mpibench. Upgrade, or delete it to start again.")
            self.history = msgspec.convert(about, History)

    def save(self, trainer: Trainer, history: History, shard_group: Any = None) -> None:
        """Collective; but only rank 0 can fail, and only after the collectives."""
        own = self._world.comm.gather((_joined(trainer.own_state()), trainer.stopwatch.table()))
        stream = trainer.shards and ShardStream(trainer.shards, self._world, shard_group)
        if self._world.rank:
            if stream:
                stream.send()
            return
        about = json.dumps(
            msgspec.to_builtins(history) | {"version": _VERSION, "request": self._request}
        ).encode()
        states, tables = map(np.stack, zip(*own, strict=True))
        arrays: dict[str, Any] = {"about": np.frombuffer(about, np.uint8), "own": states, "tables": tables}
        pieces = stream.collect() if stream else iter(())

        def write(file: BinaryIO) -> None:
            arrays["shard_bytes"] = stream.shard_bytes if stream else []
            np.savez(file, *trainer.shared_state(), **arrays)
            if stream:
                with (
                    zipfile.ZipFile(file, "a") as archive,
                    archive.open(_SHARDS, "w", force_zip64=True) as entry,
                ):
                    entry.writelines(each.data for each in pieces)

        try:
            replace_whole(self.path, write)
        except OSError as error:
            deque(pieces, 0)  # the other ranks are still sending
            raise MpibenchError(
                f"could not save the checkpoint in {self.path.parent}: {error.strerror}."
            ) from None

    def restore(
        self, trainer: Trainer, fingerprints: Mapping[str, str], total_steps: int, shard_group: Any = None
    ) -> History | None:
        """Collective."""
        comm = self._world.comm
        if not (history := comm.bcast(self.history)):
            return None
        shared, own, rows = trainer.shared_state(), trainer.own_state(), None
        stream = trainer.shards and ShardStream(trainer.shards, self._world, shard_group)
        with self._world.share_errors():
            if self._world.rank == 0:
                states, tables, *stored = self._read(
                    "own", "tables", *(f"arr_{n}" for n in range(len(shared)))
                )
                changed = [
                    name for name, old in history.fingerprints.items() if fingerprints.get(name) != old
                ]
                if changed := changed or (["the data"] if tables.shape[1] > total_steps else []):
                    raise BadInput(
                        f"{changed[0]} has changed since {self.path} was saved, so the run cannot resume. "
                        "Undo the change, or delete the checkpoint to start again."
                    )
                if [a.nbytes for a in (*stored, states[0])] != [a.nbytes for a in (*shared, _joined(own))]:
                    raise BadInput(f"{self.path} does not fit this network. Delete it to start again.")
                if stream and self._read("shard_bytes")[0].tolist() != stream.shard_bytes:
                    raise BadInput(
                        f"{self.path} was sharded in another way. Use as many ranks per node as before, or "
                        "delete it to start again."
                    )
                shared, rows = stored, list(zip(states, tables, strict=True))
        for array in shared:
            comm.Bcast(array.reshape(-1).view(np.uint8))
        state, table = comm.scatter(rows)
        parts = np.split(state, np.cumsum([array.nbytes for array in own]))
        trainer.restore(
            shared, [part.copy().view(a.dtype).reshape(a.shape) for a, part in zip(own, parts, strict=False)]
        )
        if stream:
            self._restore_shards(stream)
        trainer.stopwatch.resume(table)
        return history

    def _restore_shards(self, stream: ShardStream) -> None:
        """If the file is damaged, rank 0 alone fails, and the watchdog ends the others."""
        if self._world.rank:
            stream.receive()
            return
        with self._reading(), zipfile.ZipFile(self.path) as archive, archive.open(_SHARDS) as entry:
            stream.distribute(entry.read)

    def remove(self) -> None:
        if self._world.rank == 0:
            for path in (self.path, self.path.with_suffix(".lock")):
                path.unlink(missing_ok=True)

    def _read(self, *names: str) -> list[Any]:
        with self._reading(), np.load(self.path) as file:
            return [file[name] for name in names]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _UNREADABLE as error:
            raise BadInput(f"cannot resume from {self.path} ({error}). Delete it to start again.") from None


def _request_of(path: Path) -> Request:
    """Returns what another run was asked for. It is empty if that run is still going, or unreadable."""
    try:
        if not (held := lock(path.with_suffix(".lock"))):
            return {}
        with held, np.load(path) as file:
            about = json.loads(file["about"].tobytes())
        # Earlier releases stored no request, and only the name gives the number of ranks.
        return about.get("request") or {"ranks": int(path.name[1:].partition("-")[0])}
    except (BadInput, *_UNREADABLE):
        return {}


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)
