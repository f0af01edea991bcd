"""Backpressure on large responses, which stay in memory until their clients have read them.

Only a few are in flight at once. The others wait before they are built, and so hold no memory.
"""

import asyncio
from contextvars import ContextVar

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LARGE_RESPONSE_BYTES, _CHUNK_BYTES = 2**20, 2**16
STALL_TIMEOUT_SECONDS = 10.0

_current_sender: ContextVar[_ResponseSender] = ContextVar("response_sender")


class _ResponseSender:
    def __init__(self, send: Send, slots: anyio.Semaphore) -> None:
        self._send, self.slots = send, slots
        self.has_slot = self._has_stalled = False

    async def send(self, message: Message) -> None:
        """Send a large body in chunks, since the server blocks only between messages."""
        if not self.has_slot:
            await self._send(message)
        elif not (body := message.get("body")):
            await self._send_unless_stalled(message)
        else:
            for start in range(0, len(body), _CHUNK_BYTES):
                end = start + _CHUNK_BYTES
                has_more = end < len(body) or message.get("more_body", False)
                chunk = {**message, "body": body[start:end], "more_body": has_more}
                await self._send_unless_stalled(chunk)

    async def _send_unless_stalled(self, message: Message) -> None:
        """Drop the rest of the response if its client stalls while another waits for a slot."""
        if self._has_stalled:
            return
        task = asyncio.ensure_future(self._send(message))
        try:
            while not (await asyncio.wait([task], timeout=STALL_TIMEOUT_SECONDS))[0]:
                if self.slots.statistics().tasks_waiting:
                    self._has_stalled = True
                    return
            task.result()
        finally:
            task.cancel()


class BackpressureMiddleware:
    def __init__(self, app: ASGIApp, slots: anyio.Semaphore) -> None:
        self._app, self._slots = app, slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sender = _ResponseSender(send, self._slots)
        try:
            with _current_sender.set(sender):
                await self._app(scope, receive, sender.send)
        finally:
            if sender.has_slot:
                self._slots.release()


async def acquire_response_slot(response_bytes: float) -> None:
    """Wait for a slot if the response will be large. It is held until the response is sent."""
    if response_bytes > _LARGE_RESPONSE_BYTES and not (sender := _current_sender.get()).has_slot:
        await sender.slots.acquire()
        sender.has_slot = True
