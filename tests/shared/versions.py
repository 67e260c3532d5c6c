"""Two mounted apps with the same routes, whose guards FastAPI builds on their first requests."""

import os

from fastapi import FastAPI

from guardrail import Guardrail, RateLimit

app = FastAPI()
for prefix in ("/v1", "/v2"):
    version = FastAPI()
    version.add_middleware(Guardrail, rate_limit=RateLimit("1/hour", per="all"))
    version.get("/pid")(lambda: os.getpid())
    app.mount(prefix, version)
