"""The private socket between the supervisor and a worker. Either end may ask the other."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self

#: By the name of a question, what answers it.
Answerers = Mapping[str, Callable[..., Awaitable[Any]]]
_LENGTH_BYTES = 8


class Channel:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, answerers: Answerers
    ) -> None:
        self._reader, self._writer = reader, writer
        self._answerers = answerers
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        #: Ends when the other end has gone.
        self.listening = asyncio.create_task(self._listen())

    @classmethod
    async def over(cls, end: socket.socket, answerers: Answerers) -> Self:
        return cls(*await asyncio.open_connection(sock=end), answerers)

    async def ask(self, question: str, *arguments: Any) -> Any:
        """The answer, or None if the other end has gone."""
        if self.listening.done():
            return None
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self._send(number, question, arguments)
        try:
            await asyncio.wait([answer, self.listening], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._asked[number]
        return answer.result() if answer.done() else None

    def _send(self, number: int, question: str | None, content: Any) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps((number, question, content))
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def _listen(self) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                number, question, content = pickle.loads(await self._reader.readexactly(length))
                if question is not None:
                    task = asyncio.create_task(self._answer(number, question, content))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
                elif number in self._asked:
                    self._asked[number].set_result(content)
        self._writer.close()

    async def _answer(self, number: int, question: str, arguments: tuple[Any, ...]) -> None:
        self._send(number, None, await self._answerers[question](*arguments))
