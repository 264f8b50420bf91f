"""Many clients against a server of our own on loopback, a third of whom give up."""

import asyncio
import json
import random
import secrets
import time
from typing import Any

import httpx
import psutil

from dssd import Engine
from dssd.serving import defaults
from tests.browser import demo

CLIENTS, REQUESTS, EARLY, PATIENCE = 40, 200, 20, 300
TOPICS = "tides", "bread", "owls", "chess", "glaciers", "violins", "maps", "honey"


class Api:
    """Gradio's queue, spoken directly, so that a client can really drop its connection."""

    def __init__(self, address: str) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(
            base_url=f"{address}/gradio_api", timeout=PATIENCE, limits=limits
        )
        events = httpx.get(f"{address}/config").json()["dependencies"]
        self._index = next(each["id"] for each in events if each["api_name"] == "generate")

    async def ask(self, prompt: str, options: Any, give_up: str = "", after: float = 0) -> Any:
        """The statistics. Or, if it is to cancel or to disconnect, the time at which it did."""
        call = {"fn_index": self._index, "session_hash": secrets.token_hex(8)}
        joined = await self._http.post(
            "/queue/join", json={**call, "data": [prompt, options, None]}
        )
        async with self._http.stream("GET", "/queue/data", params=call) as events:
            if give_up:
                await asyncio.sleep(after)
                then = time.perf_counter()
                if give_up == "cancel":
                    await self._http.post("/cancel", json={**call, **joined.json()})
                return then
            async for line in events.aiter_lines():
                if line and (event := json.loads(line[5:]))["msg"] == "process_completed":
                    return event["output"]["data"][0]["stats"]


def draw(rng: random.Random) -> tuple[str, dict[str, Any], str, float]:
    prompt = f"Tell me about {rng.choice(TOPICS)}. " * rng.randint(1, 12)
    options = {
        "max_new_tokens": rng.randint(8, 64),
        "temperature": rng.choice((0, 0.8)),
        "seed": rng.getrandbits(20),
    }
    return (
        prompt,
        options,
        rng.choice(("", "", "", "", "cancel", "disconnect")),
        8 * rng.random() ** 2,
    )


async def crowd(api: Api, server: psutil.Process) -> list[tuple[Any, str]]:
    rng, finished, memory = random.Random(0), [], []
    requests = iter([draw(rng) for _ in range(REQUESTS)])

    async def client() -> None:
        for request in requests:
            answer = await asyncio.wait_for(api.ask(*request), PATIENCE)
            memory.append(server.memory_info().rss / 1e6)
            if not request[2]:
                finished.append((request, answer["text"]))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    print(f"{len(memory)} requests ended, and {REQUESTS - len(finished)} of them gave up")
    print(f"Memory: {memory[EARLY - 1]:,.0f} MB after {EARLY}, and {memory[-1]:,.0f} MB after all")
    return finished


async def stops(api: Api) -> None:
    for stage, prompt, after in (
        ("decoding", "Count up from one.", 0.5),
        ("prefill", "word " * 8000, 6.0),
    ):
        for way in ("cancel", "disconnect"):
            then = await api.ask(prompt, {"max_new_tokens": 2000, "compare": True}, way, after)
            stats = await api.ask("Hi", {"max_new_tokens": 1})
            seconds = time.perf_counter() - then - stats["first_token_seconds"]
            print(f"Free after a {way} during {stage}: within {seconds:.2f} s")


async def main() -> None:
    with demo(model := defaults.models()[0]) as address:
        api, (server,) = Api(address), psutil.Process().children()
        await api.ask("Hi", {"max_new_tokens": 1})
        finished = await crowd(api, server)
        await stops(api)
    engine = Engine.load(model)
    same = sum(
        engine.generate(prompt, **options).text == text for (prompt, options, *_), text in finished
    )
    print(f"{same} of {len(finished)} finished texts equal their solo runs")


if __name__ == "__main__":
    asyncio.run(main())
