from fastapi import FastAPI

from guardrail import Guard, Guardrail, RateLimit, Rule

app = FastAPI()
guard = Guard(default_rule=Rule(rate_limit=RateLimit("3/hour", per="client")))
app.add_middleware(Guardrail, guard=guard)


@app.post("/login")
@guard.rule(rate_limit=RateLimit("2/hour", per="client"))
async def login(): ...


@app.get("/search")
@guard.rule(rate_limit=RateLimit("5/hour", per="client"))
async def search(page: int = 1): ...


@app.get("/items/{id}")
async def item(id: int): ...


@app.get("/news")
async def news(): ...


@app.get("/ping")
@guard.rule(exempt=True)
async def ping(): ...


@app.get("/healthz")
async def health(): ...
