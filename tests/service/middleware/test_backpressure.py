"""Only a few large responses are in flight at once."""

import asyncio

import anyio

from service.middleware import backpressure


def test_stalled_clients_delay_no_small_response_and_are_dropped_for_a_large_one(monkeypatch):
    monkeypatch.setattr(backpressure, "STALL_TIMEOUT_SECONDS", 0.01)
    build_order, received_chunks = [], {}

    async def respond(scope, receive, send):
        await backpressure.acquire_response_slot(scope["size"])
        build_order.append(scope["name"])
        await send({"type": "http.response.body", "body": b"x" * scope["size"]})

    async def send_request(app, name, size):
        async def send(message):
            if name == "stalled":
                await asyncio.Event().wait()
            if name == "slow":
                await asyncio.sleep(0.03)
            chunk = len(message["body"]), message.get("more_body")
            received_chunks.setdefault(name, []).append(chunk)

        await app({"name": name, "size": size}, None, send)

    async def main():
        app = backpressure.BackpressureMiddleware(respond, anyio.Semaphore(2))
        large_size = 2**20 + 1
        await send_request(app, "slow", large_size)
        tasks = [asyncio.create_task(send_request(app, "stalled", large_size)) for _ in range(2)]
        await asyncio.sleep(0.05)
        assert not any(task.done() for task in tasks)
        await asyncio.gather(send_request(app, "large", large_size), send_request(app, "small", 10))
        assert any(task.done() for task in tasks)

    asyncio.run(main())
    assert build_order == ["slow", "stalled", "stalled", "small", "large"]
    all_chunks = [(2**16, True)] * 16 + [(1, False)]
    assert received_chunks == {"slow": all_chunks, "small": [(10, None)], "large": all_chunks}
