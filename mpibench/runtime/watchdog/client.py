"""A rank's side of the watchdog: it starts the monitor, says what it is doing, and leaves when told to."""

import ctypes
import faulthandler
import json
import math
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpibench.runtime.watchdog import heartbeat
from mpibench.runtime.watchdog.processes import (
    CANCEL_SECONDS,
    DUMP_SIGNAL,
    STOP_SIGNALS,
    descendants,
    end_descendants,
    module_command,
)
from mpibench.runtime.watchdog.roll_call import RollCall

_ANSWER_SECONDS = 20
_PR_SET_CHILD_SUBREAPER = 36


class Watchdog:
    def __init__(
        self, rank: int, size: int, cancel_command: Sequence[str], own_group: bool, guest: bool = False
    ) -> None:
        """`cancel_command` ends the ranks that no monitor can reach, where the launcher would not.

        As a `guest` in a user's own program, it takes no signal unless `take_signals` is called.
        """
        self.size, self.interrupted = size, False
        self.result: Path | None = None
        self.exit_hooks: list[Callable[[], None]] = []
        self.exit_code = 0  # for the exit hooks
        self._folders: list[Path] = []
        self._spared: set[int] | None = None  # by `end_later_processes`
        self._roll_call: RollCall | None = None
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._line, theirs = socket.socketpair()
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stacks = heartbeat.memory_file()
        shared = theirs.fileno(), signals, heartbeat.own_file(), stacks
        about = rank, size, json.dumps(cancel_command), os.getpid()
        # Launchers signal a rank's whole process group. The monitor inherits this mask, and keeps it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR2])
        self._monitor = subprocess.Popen(
            module_command("mpibench.runtime.watchdog.monitor", *about, *shared, site_packages=False),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=shared,
            # Hydra kills every group the moment that a rank dies. Elsewhere Ctrl-Z must suspend both of us.
            process_group=0 if own_group else None,
        )
        theirs.close()
        os.close(signals)
        if not (guest and faulthandler.is_enabled()):
            faulthandler.enable(stacks)
        faulthandler.register(DUMP_SIGNAL, stacks)
        self._guest = guest
        if not guest:
            signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)  # which also works inside a collective
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        sys.meta_path.insert(0, heartbeat.BeatOnImport())
        os.register_at_fork(after_in_child=self._forget)
        threading.Thread(target=self._listen, name="mpibench-watch", daemon=True).start()

    def begin(self, timeout: float) -> None:
        self.result = None
        self._send(timeout=timeout, result=None, finished=False)
        self.stage("starting")

    def wait_for_ever(self) -> None:
        self._send(timeout=math.inf)

    def answer_roll_call(self, roll_call: RollCall | None) -> None:
        """Answers this roll call, or ends the current one if it is given None."""
        earlier, self._roll_call = self._roll_call, roll_call if roll_call and roll_call.answer() else None
        self._send(roll_call=self._roll_call)
        if earlier:
            earlier.leave()

    def take_signals(self, take: bool) -> None:
        """A guest takes only the signals that would end the process at once. False gives them back."""
        before, after = (signal.SIG_DFL, self._on_signal) if take else (self._on_signal, signal.SIG_DFL)
        if self._guest and threading.current_thread() is threading.main_thread():
            for number in (each for each in STOP_SIGNALS if signal.getsignal(each) == before):
                signal.signal(number, after)

    def stage(self, name: str | None, *, reading: bool = False, saves: bool = False) -> None:
        """While `reading`, bytes read count as progress. Where it `saves`, it answers signals itself.

        Without a name, it may stand still for any time.
        """
        heartbeat.advance()
        self._send(stage=name, reading=reading, saves=saves)

    def identify(self, rank: int, size: int) -> None:
        """As MPI has them. Some launchers do not say."""
        self._send(rank=rank, size=size)

    def keep(self, result: Path | None) -> None:
        """The snapshot to mark if the job fails."""
        self.result = result
        self._send(result=result and str(result))

    def remove_at_exit(self, folder: Path) -> None:
        self._folders.append(folder)
        self._send(remove=str(folder))

    def remove_folders(self) -> None:
        """Does it now, as a large one takes longer than an exit may."""
        while self._folders:
            self.stage(None, saves=True)
            shutil.rmtree(self._folders.pop(), ignore_errors=True)

    def put_back_at_exit(self, store: Path) -> None:
        """In case the rank is killed before it can do so itself. See kept_files.py."""
        self._send(put_back=str(store))

    def end_later_processes(self) -> None:
        """Those that are started from now on end with the rank, even if they were put in the background."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._spared = descendants(os.getpid())
        self._send(spared=list(self._spared))

    def end_within(self, seconds: float, exit_code: int) -> None:
        self._send(end_seconds=seconds, exit_code=exit_code)

    def tidy(self, exit_code: int = 0) -> None:
        """The last thing before the process exits."""
        self.exit_code = exit_code
        if self._spared is not None:
            end_descendants(os.getpid(), self._spared)
        for hook in self.exit_hooks:
            hook()

    def lead(self, address: str) -> Any:
        """Makes this monitor the one that others report to. Returns what they need for `follow`, or None."""
        return self._ask(lead=address)

    def follow(self, invitation: Any, wait_seconds: float | None) -> bool:
        """If the leader is lost, this monitor says so after that wait, and with None leaves it to others."""
        return bool(self._ask(follow=invitation, wait_seconds=wait_seconds))

    def fail(self, message: str, detail: str, exit_code: int) -> None:
        """Has every rank ended. Returns only if the monitor is gone."""
        self._ask(_ANSWER_SECONDS + CANCEL_SECONDS, failure=message, detail=detail, exit_code=exit_code)

    def finish(self) -> None:
        """The job is over, and an exit is no failure. Ending MPI or a thread may still hang."""
        self._send(finished=True, result=None)
        self.stage("exiting", saves=True)

    def _forget(self) -> None:
        """In a process that the rank forks, whose signals and exit are its own."""
        signal.set_wakeup_fd(-1)
        for number in (each for each in STOP_SIGNALS if signal.getsignal(each) == self._on_signal):
            signal.signal(number, signal.SIG_DFL)
        with suppress(OSError):  # if it has been forked twice
            os.close(self._line.detach())

    def _on_signal(self, number: int, frame: object) -> None:
        self.interrupted = True

    def _send(self, **message: Any) -> None:
        with suppress(OSError):
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def _ask(self, seconds: float = _ANSWER_SECONDS, **message: Any) -> Any:
        self._send(**message)
        with suppress(queue.Empty):
            return self._answers.get(timeout=seconds if self._monitor.poll() is None else 0)
        return None

    def _listen(self) -> None:
        with suppress(OSError):
            for line in self._line.makefile("rb"):
                if "exit_code" in (message := json.loads(line)):
                    self._leave(message["exit_code"])
                self._answers.put(message["answer"])
        self._answers.put(None)

    def _leave(self, exit_code: int) -> None:
        try:
            self.tidy(exit_code)
            sys.stdout.flush()
        finally:
            os._exit(exit_code)  # an orderly exit would wait for the other ranks
