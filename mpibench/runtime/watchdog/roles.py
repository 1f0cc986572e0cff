"""How a monitor confers with the others: not yet or not at all, as their leader, or as a follower."""

import asyncio
import hmac
import resource
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mpibench.runtime.watchdog.channel import LONGEST_BYTES, Channel
from mpibench.runtime.watchdog.diagnosis import RankStatus, diagnose, silent
from mpibench.runtime.watchdog.rank_probe import RankProbe
from mpibench.runtime.watchdog.termination import Termination

_ANSWER_SECONDS = 3
_LAST_TO_SPEAK_SECONDS = 4
_LOST = "was killed, or its node went down."


class Standalone:
    """Those that are likelier to know the cause speak sooner, and the launcher then ends the rest."""

    def __init__(self, probe: RankProbe, size: int, end: Callable[[Termination], None]) -> None:
        self.probe, self.size, self.end = probe, size, end
        self._released = False

    async def check(self, timeout: float) -> None:
        """Called again and again while the rank shows no progress."""
        probe = self.probe
        waits_for_others = self.size > 1 and not probe.stopped and probe.stage != "starting"
        if probe.idle_seconds >= timeout + 2 * waits_for_others + 3 * (waits_for_others and probe.rank > 0):
            await self.report(Termination(diagnose([await probe.status(timeout)], {}, timeout)))

    async def report(self, termination: Termination) -> None:
        self.end(termination._replace(out_of_reach=self.size > 1))

    def tell(self, **message: Any) -> None:
        """Sends a message to the other monitors."""

    def release(self) -> None:
        """From here on, neither its silence nor theirs means anything."""
        self.tell(finished=True)
        self._released = True


class Leader(Standalone):
    async def listen(self, address: str) -> Any:
        self._token = secrets.token_hex(16)
        self._followers: dict[int, tuple[str, Channel]] = {}
        self._statuses: dict[int, RankStatus] = {}
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        server = await asyncio.start_server(self._serve, address, 0, backlog=self.size, limit=LONGEST_BYTES)
        return [address, server.sockets[0].getsockname()[1], self._token, self.probe.host]

    async def check(self, timeout: float) -> None:
        """A job hangs only if no rank makes progress: one may be copying data while the others wait."""
        self._statuses = {}
        self.tell(roll_call=timeout)
        own = await self.probe.status(timeout)
        for _ in range(10 * _ANSWER_SECONDS):
            if self._followers.keys() - self._statuses.keys():
                await asyncio.sleep(0.1)
        statuses = [own, *self._statuses.values()]
        if (left := timeout - min(each.idle_seconds for each in statuses)) > 0:
            await asyncio.sleep(min(left, 10))
            return
        unheard = {rank: host for rank, (host, _) in self._followers.items() if rank not in self._statuses}
        await self.report(Termination(diagnose(statuses, unheard, timeout), out_of_reach=bool(unheard)))

    async def report(self, termination: Termination) -> None:
        self.end(
            termination._replace(
                out_of_reach=termination.out_of_reach or len(self._followers) < self.size - 1
            )
        )

    def tell(self, **message: Any) -> None:
        for _, channel in self._followers.values():
            channel.send(**message)

    def dismiss(self) -> None:
        for _, channel in self._followers.values():
            channel.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, hello = Channel(reader, writer), None
        with suppress(TimeoutError):
            hello = await asyncio.wait_for(channel.receive(), _ANSWER_SECONDS)
        if not (hello and hmac.compare_digest(ascii(hello.get("token")), ascii(self._token))):
            channel.close()
            return
        rank, host = hello["rank"], hello["host"]
        self._followers[rank] = host, channel
        channel.send(here=True)
        async for message in channel:
            if "status" in message:
                self._statuses[rank] = RankStatus(*message["status"])
            elif "termination" in message:
                await self.report(Termination(*message["termination"]))
            elif "finished" in message:
                del self._followers[rank]
                return
            else:
                channel.send(here=True)
        if not self._released:
            await self.report(Termination(f"rank {rank} on {host} {_LOST}", out_of_reach=True, killed=True))


class Follower(Standalone):
    async def join(self, invitation: Any, wait_seconds: float | None) -> bool:
        address, port, token, self._leaders_host = invitation
        self._wait_seconds, self._heard = wait_seconds, asyncio.Event()
        self._leader = Channel(*await asyncio.open_connection(address, port, limit=LONGEST_BYTES))
        self.tell(token=token, rank=self.probe.rank, host=self.probe.host)
        welcome = await self._leader.receive()
        self._task = welcome and asyncio.create_task(self._obey())
        return bool(welcome)

    async def check(self, timeout: float) -> None:
        if self._released:
            await super().check(timeout)
        elif self.probe.idle_seconds >= timeout + _ANSWER_SECONDS + 2:  # by when the leader would have spoken
            if not await self._is_answered(anyone_there=True):
                await self._without_leader(Termination(silent(0, self._leaders_host, timeout)))
            await asyncio.sleep(_ANSWER_SECONDS)

    async def report(self, termination: Termination) -> None:
        if self._released or not await self._is_answered(termination=termination):
            await super().report(termination)

    def tell(self, **message: Any) -> None:
        self._leader.send(**message)

    async def _is_answered(self, **message: Any) -> bool:
        self._heard.clear()
        self.tell(**message)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._heard.wait(), _ANSWER_SECONDS)
        return self._heard.is_set()

    async def _obey(self) -> None:
        decided = None
        async for message in self._leader:
            self._heard.set()
            if "roll_call" in message:
                self.tell(status=await self.probe.status(message["roll_call"]))
            elif "decided" in message:  # the leader still needs the job alive, and hangs up when it does not
                decided = Termination("", message["decided"])
            elif "finished" in message:
                self._released = True
                return
        if decided:
            self.end(decided)
        elif not self._released:
            await self._without_leader(Termination(f"rank 0 on {self._leaders_host} {_LOST}", killed=True))

    async def _without_leader(self, termination: Termination) -> None:
        speaks = self._wait_seconds is not None
        await asyncio.sleep(_LAST_TO_SPEAK_SECONDS if self._wait_seconds is None else self._wait_seconds)
        self.end(termination._replace(message=termination.message if speaks else "", out_of_reach=speaks))
