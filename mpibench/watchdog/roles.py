"""How a sentinel confers with the others: not yet or not at all, as their leader, or as a follower."""

import asyncio
import hmac
import resource
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mpibench.watchdog.channel import LONGEST_BYTES, Channel
from mpibench.watchdog.ending import Ending
from mpibench.watchdog.verdict import Sighting, judge, silent
from mpibench.watchdog.ward import Ward

_ANSWER_SECONDS = 3
_LAST_TO_SPEAK_SECONDS = 4
_LOST = "was killed, or its node went down."


class Alone:
    """Those that are likelier to know the cause speak sooner, and the launcher then ends the rest."""

    def __init__(self, ward: Ward, size: int, end: Callable[[Ending], None]) -> None:
        self.ward, self.size, self.end = ward, size, end
        self._released = False

    async def check(self, timeout: float) -> None:
        """Called again and again while the rank shows no progress."""
        ward = self.ward
        waits_for_others = self.size > 1 and not ward.stopped and ward.stage != "starting"
        if ward.idle_seconds >= timeout + 2 * waits_for_others + 3 * (waits_for_others and ward.rank > 0):
            await self.report(Ending(judge([await ward.sighting(timeout)], {}, timeout)))

    async def report(self, ending: Ending) -> None:
        self.end(ending._replace(out_of_reach=self.size > 1))

    def tell(self, **message: Any) -> None:
        """To the other sentinels."""

    def release(self) -> None:
        """From here on, neither its silence nor theirs means anything."""
        self.tell(finished=True)
        self._released = True


class Leader(Alone):
    async def listen(self, address: str) -> Any:
        self._token = secrets.token_hex(16)
        self._followers: dict[int, tuple[str, Channel]] = {}
        self._sightings: dict[int, Sighting] = {}
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        server = await asyncio.start_server(self._serve, address, 0, backlog=self.size, limit=LONGEST_BYTES)
        return [address, server.sockets[0].getsockname()[1], self._token, self.ward.host]

    async def check(self, timeout: float) -> None:
        """A job hangs only if no rank makes progress: one may be copying data while the others wait."""
        self._sightings = {}
        self.tell(roll_call=timeout)
        own = await self.ward.sighting(timeout)
        for _ in range(10 * _ANSWER_SECONDS):
            if self._followers.keys() - self._sightings.keys():
                await asyncio.sleep(0.1)
        sightings = [own, *self._sightings.values()]
        if (left := timeout - min(each.idle_seconds for each in sightings)) > 0:
            await asyncio.sleep(min(left, 10))
            return
        unheard = {rank: host for rank, (host, _) in self._followers.items() if rank not in self._sightings}
        await self.report(Ending(judge(sightings, unheard, timeout), out_of_reach=bool(unheard)))

    async def report(self, ending: Ending) -> None:
        self.end(ending._replace(out_of_reach=ending.out_of_reach or len(self._followers) < self.size - 1))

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
            if "sighting" in message:
                self._sightings[rank] = Sighting(*message["sighting"])
            elif "ending" in message:
                await self.report(Ending(*message["ending"]))
            elif "finished" in message:
                del self._followers[rank]
                return
            else:
                channel.send(here=True)
        if not self._released:
            await self.report(Ending(f"rank {rank} on {host} {_LOST}", out_of_reach=True, killed=True))


class Follower(Alone):
    async def join(self, invitation: Any, wait_seconds: float | None) -> bool:
        address, port, token, self._leaders_host = invitation
        self._wait_seconds, self._heard = wait_seconds, asyncio.Event()
        self._leader = Channel(*await asyncio.open_connection(address, port, limit=LONGEST_BYTES))
        self.tell(token=token, rank=self.ward.rank, host=self.ward.host)
        welcome = await self._leader.receive()
        self._task = welcome and asyncio.create_task(self._obey())
        return bool(welcome)

    async def check(self, timeout: float) -> None:
        if self._released:
            await super().check(timeout)
        elif self.ward.idle_seconds >= timeout + _ANSWER_SECONDS + 2:  # by when the leader would have spoken
            if not await self._is_answered(anyone_there=True):
                await self._without_leader(Ending(silent(0, self._leaders_host, timeout)))
            await asyncio.sleep(_ANSWER_SECONDS)

    async def report(self, ending: Ending) -> None:
        if self._released or not await self._is_answered(ending=ending):
            await super().report(ending)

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
                self.tell(sighting=await self.ward.sighting(message["roll_call"]))
            elif "decided" in message:  # the leader still needs the job alive, and hangs up when it does not
                decided = Ending("", message["decided"])
            elif "finished" in message:
                self._released = True
                return
        if decided:
            self.end(decided)
        elif not self._released:
            await self._without_leader(Ending(f"rank 0 on {self._leaders_host} {_LOST}", killed=True))

    async def _without_leader(self, ending: Ending) -> None:
        speaks = self._wait_seconds is not None
        await asyncio.sleep(_LAST_TO_SPEAK_SECONDS if self._wait_seconds is None else self._wait_seconds)
        self.end(ending._replace(message=ending.message if speaks else "", out_of_reach=speaks))
