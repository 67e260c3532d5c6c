from flask import Flask

from guardrail import Guard, RateLimit, Rule, WSGIGuardrail

app = Flask(__name__)
guard = Guard(default_rule=Rule(rate_limit=RateLimit("3/hour", per="client")))
app.wsgi_app = WSGIGuardrail(app.wsgi_app, guard=guard)


@app.post("/login")
@guard.rule(rate_limit=RateLimit("2/hour", per="client"))
def login():
    return ""


@app.get("/search")
@guard.rule(rate_limit=RateLimit("5/hour", per="client"))
def search():
    return ""


@app.route("/items/<int:id>", methods=["GET", "PUT"])
def item(id):
    return ""


@app.get("/news")
def news():
    return ""


@app.get("/ping")
@guard.rule(exempt=True)
def ping():
    return ""


@app.get("/healthz")
def health():
    return ""
