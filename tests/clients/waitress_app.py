from guardrail import RateLimit, WSGIGuardrail


def _app(environ, start_response):
    start_response("200 OK", [])
    return [b""]


ONE_EACH = RateLimit("1/hour", per="client")
trusting = WSGIGuardrail(_app, rate_limit=ONE_EACH, trusted_proxies="127.0.0.1", adaptive=False)
wary = WSGIGuardrail(_app, rate_limit=ONE_EACH, trusted_proxies="10.0.0.5", adaptive=False)
