"""`Guard.from_env()`."""

import pytest

from guardrail import Breaker, ConfigError, Guard, RateLimit


@pytest.fixture
def from_env(monkeypatch):
    def read(variables, **options):
        for name, value in variables.items():
            monkeypatch.setenv(f"GUARDRAIL_{name}", value)
        return Guard.from_env(**options)._runtime.settings

    return read


@pytest.mark.parametrize(
    ("variables", "meant"),
    [
        ({"MAX_CONCURRENCY": " 8\r"}, {"max_concurrency": 8}),
        ({"MAX_CONCURRENCY": "", "REDIS": ""}, {}),
        *(({"ADAPTIVE": no}, {"adaptive": False}) for no in ("false", "False", "0", "no", "OFF")),
        ({"MODE": "off", "NAME": "123"}, {"mode": "off", "name": "123"}),
        ({"SECRET": "1" * 20}, {"secret": "1" * 20}),
        ({"MAX_CPU": "0.9", "CLIENT_TIMEOUT": "2s"}, {"max_cpu": 0.9, "client_timeout": 2}),
        ({"STALL_TIMEOUT": "false"}, {"stall_timeout": False}),
        (
            {"TRUSTED_PROXIES": "10.0.0.0/8, ::1,unix,"},
            {"trusted_proxies": ["10.0.0.0/8", "::1", "unix"]},
        ),
        ({"CORS_ORIGINS": '["https://a.example"]'}, {"cors_origins": "https://a.example"}),
        ({"BREAKER": "1"}, {"breaker": True}),
        ({"BREAKER": "true", "BREAKER__PROBES": "1"}, {"breaker": Breaker(probes=1)}),
        (
            {"BREAKER__OPEN_FOR": "5s", "BREAKER__FAILURE_STATUSES": "500,502"},
            {"breaker": Breaker(open_for=5, failure_statuses=[500, 502])},
        ),
        *(
            (variables, {"rate_limit": RateLimit("5/minute", per="client")})
            for variables in (
                {"RATE_LIMIT__RATE": "5/minute", "RATE_LIMIT__PER": "client"},
                {"RATE_LIMIT": "5/minute", "RATE_LIMIT__PER": "client"},
                {"RATE_LIMIT": '{rate = "5/minute", per = "client"}'},
                {"RATE_LIMIT": '{"rate": "5/minute", "per": "client"}'},
            )
        ),
        (
            {
                "SERVICE_HOST": "10.0.0.1",
                "PORT": "tcp://10.0.0.1:80",
                "PORT_80_TCP_ADDR": "10.0.0.1",
            },
            {},
        ),
    ],
    ids=str,
)
def test_text_is_read_as_it_is_meant(from_env, variables, meant):
    assert from_env(variables) == Guard(**meant)._runtime.settings


def test_a_rules_file_and_code_add_to_the_variables(from_env, tmp_path):
    (path := tmp_path / "rules.toml").write_text('[rules."/a"]\nmax_concurrency = 1')
    settings = from_env({"RULES_FILE": str(path), "NAME": "shop"}, on_event=print)
    assert (list(settings.rules), settings.name, settings.on_event) == (["/a"], "shop", (print,))
    with pytest.raises(ConfigError, match="GUARDRAIL_NAME: is set in code too"):
        from_env({}, name="other")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"MAX_CONCURENCY": "8"},
            "GUARDRAIL_MAX_CONCURENCY is no setting; did you mean 'GUARDRAIL_MAX_CONCURRENCY'",
        ),
        ({"MAX_CONCURRENCY": "eight"}, "GUARDRAIL_MAX_CONCURRENCY: 'eight'"),
        ({"BREAKER__OPEN_FRO": "5"}, "GUARDRAIL_BREAKER__OPEN_FRO: "),
        ({"BREAKER": "off", "BREAKER__PROBES": "5"}, "GUARDRAIL_BREAKER__PROBES is given twice"),
        ({"ON_EVENT": "print"}, "pass it in code"),
        ({"SECRETT": "hunter2"}, "GUARDRAIL_SECRETT"),
        ({"SECRET": "hunter2"}, "GUARDRAIL_SECRET: "),
        ({"REDIS_URL": "redis://:hunter2@cache"}, "did you mean 'GUARDRAIL_REDIS'"),
        ({"REDIS": "http://:hunter2@cache"}, "GUARDRAIL_REDIS: "),
        (
            {"REDIS": "redis://:hunter2@cache:x", "NAME": "shop"},
            "GUARDRAIL_REDIS: this URL cannot be used; write redis://[user:",
        ),
        ({"RATE_LIMIT": "5/minute"}, "GUARDRAIL_RATE_LIMIT__PER: say who is counted"),
        ({"NAME": "redis://:hunter2@cache"}, "GUARDRAIL_NAME: "),
    ],
    ids=str,
)
def test_a_mistake_names_its_variable_and_no_secret(from_env, variables, message):
    with pytest.raises(ConfigError) as caught:
        from_env(variables)
    assert message in str(caught.value) and "hunter2" not in str(caught.value)
