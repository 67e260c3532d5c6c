"""A server's app, whose limits stand on its handlers."""

import os

from flask import Flask

from guardrail import Guard, RateLimit, Rule, WSGIGuardrail

app = Flask(__name__)
guard = Guard(adaptive=False, default_rule=Rule(rate_limit=RateLimit("2/day", per="all")))
app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=guard)
app.get("/plain")(lambda: "")


@app.get("/a")
@app.get("/b")
@guard.rule(rate_limit=RateLimit("3/day", per="client"), max_concurrency=4)
def report():
    return str(os.getpid())
