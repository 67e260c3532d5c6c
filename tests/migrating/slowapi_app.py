from fastapi import FastAPI, Request
from slowapi import Limiter, _rate_limit_exceeded_handler
from slowapi.errors import RateLimitExceeded
from slowapi.middleware import SlowAPIMiddleware
from slowapi.util import get_remote_address

app = FastAPI()
limiter = Limiter(key_func=get_remote_address, default_limits=["3/hour"])
app.state.limiter = limiter
app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)
app.add_middleware(SlowAPIMiddleware)


@app.post("/login")
@limiter.limit("2/hour")
async def login(request: Request): ...


@app.get("/search")
@limiter.limit("5/hour")
async def search(request: Request, page: int = 1): ...


@app.get("/items/{id}")
async def item(id: int): ...


@app.get("/news")
async def news(): ...


@app.get("/ping")
@limiter.exempt
async def ping(): ...


@app.get("/healthz")
async def health(): ...
