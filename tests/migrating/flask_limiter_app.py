from flask import Flask
from flask_limiter import Limiter
from flask_limiter.util import get_remote_address

app = Flask(__name__)
limiter = Limiter(get_remote_address, default_limits=["3/hour"], storage_uri="memory://")
limiter.init_app(app)


@app.post("/login")
@limiter.limit("2/hour")
def login():
    return ""


@app.get("/search")
@limiter.limit("5/hour")
def search():
    return ""


@app.route("/items/<int:id>", methods=["GET", "PUT"])
def item(id):
    return ""


@app.get("/news")
def news():
    return ""


@app.get("/ping")
@limiter.exempt
def ping():
    return ""


@app.get("/healthz")
def health():
    return ""
