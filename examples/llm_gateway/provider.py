"""Stands in for a model's provider. It counts what it is sent, and can be made to hang."""

import asyncio
from collections import Counter
from typing import Literal

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

app = FastAPI()
streams, seen = Counter(), Counter()
hangs = {"before": None}


class Completion(BaseModel):
    user: str
    length: int


@app.post("/complete")
async def complete(completion: Completion):
    async def events():
        streams[completion.user] += 1
        seen["most_at_once"] = max(seen["most_at_once"], streams.total())
        try:
            for number in range(completion.length):
                while hangs["before"] == ("second" if number else "first"):
                    await asyncio.sleep(0.01)
                yield f"data: token {number}\n\n"
        finally:
            streams[completion.user] -= 1

    seen["requests"] += 1
    return StreamingResponse(events(), media_type="text/event-stream")


@app.put("/hang-before/{token}")
async def hang_before(token: Literal["first", "second", "none"]):
    hangs["before"] = token


@app.get("/seen")
async def counts():
    return {"open": streams.total(), "requests": 0, **seen}
