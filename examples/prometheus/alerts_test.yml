# Each alert has one series that must fire it, and one that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'guardrail_breaker_state{route="GET /down",state="closed"}', values: 1 0x20 }
      - { series: 'guardrail_refusals_total{route="GET /down",reason="circuit_open"}', values: 0+60x20 }
      - { series: 'guardrail_breaker_state{route="GET /idle",state="closed"}', values: 0x20 }
      - { series: 'guardrail_refusals_total{route="GET /idle",reason="circuit_open"}', values: 9+0x20 }
      - { series: 'guardrail_dependency_breaker_state{dependency="pay",state="closed"}', values: 0x20 }
      - { series: 'guardrail_dependency_refusals_total{dependency="pay",reason="circuit_open"}', values: 0+60x20 }
      - { series: 'guardrail_dependency_breaker_state{dependency="mail",state="closed"}', values: 1+0x20 }
      - { series: 'guardrail_dependency_refusals_total{dependency="mail",reason="circuit_open"}', values: 0+1x20 }
      - { series: 'guardrail_breaker_transitions_total{route="GET /flaky",state="closed"}', values: 0+1x20 }
      - { series: 'guardrail_breaker_transitions_total{route="GET /down",state="closed"}', values: 0 1+0x19 }
    alert_rule_test:
      - { eval_time: 2m, alertname: GuardrailBreakerOpen, exp_alerts: [] }
      - eval_time: 10m
        alertname: GuardrailBreakerOpen
        exp_alerts:
          - exp_labels: { severity: critical, route: GET /down, state: closed }
            exp_annotations: { summary: The breaker of GET /down does not close }
      - eval_time: 10m
        alertname: GuardrailDependencyBreakerOpen
        exp_alerts:
          - exp_labels: { severity: critical, dependency: pay, state: closed }
            exp_annotations: { summary: Calls to pay are being refused }
      - eval_time: 15m
        alertname: GuardrailBreakerFlapping
        exp_alerts:
          - exp_labels: { severity: warning, route: GET /flaky, state: closed }
            exp_annotations: { summary: The breaker of GET /flaky keeps opening and closing }

  - interval: 1m
    input_series:
      - { series: 'guardrail_requests_total{route="GET /busy",outcome="success"}', values: 0+90x20 }
      - { series: 'guardrail_requests_total{route="GET /busy",outcome="refused"}', values: 0+10x20 }
      - { series: 'guardrail_refusals_total{route="GET /busy",reason="overload"}', values: 0+10x20 }
      - { series: 'guardrail_requests_total{route="POST /login",outcome="refused"}', values: 0+10x20 }
      - { series: 'guardrail_refusals_total{route="POST /login",reason="rate_limit"}', values: 0+10x20 }
      - { series: 'guardrail_cap_limit{rule="/reports/*"}', values: 10+0x20 }
      - { series: 'guardrail_cap_in_flight{rule="/reports/*"}', values: 9+0x20 }
      - { series: 'guardrail_cap_limit{rule="*"}', values: 100+0x20 }
      - { series: 'guardrail_cap_in_flight{rule="*"}', values: 9+0x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: GuardrailSheddingLoad
        exp_alerts:
          - exp_labels: { severity: critical, route: GET /busy }
            exp_annotations: { summary: GET /busy refuses 10% of its requests for lack of room }
      - eval_time: 15m
        alertname: GuardrailCapNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, rule: /reports/* }
            exp_annotations: { summary: The cap of /reports/* is nearly full }

  - interval: 1m
    input_series:
      - { series: 'guardrail_workers_blind{instance="a"}', values: 4+0x130 }
      - { series: 'guardrail_workers_blind{instance="b"}', values: 4 0x129 }
      - { series: 'guardrail_workers_with_stale_rules{instance="a"}', values: 4+0x130 }
      - { series: 'guardrail_workers_with_stale_rules{instance="b"}', values: 4 0x129 }
      - { series: 'guardrail_workers_with_redis_down{instance="a"}', values: 4+0x130 }
      - { series: 'guardrail_workers_with_redis_down{instance="b"}', values: 4 0x129 }
      - { series: 'guardrail_shared_state{instance="a"}', values: 1 0x129 }
      - { series: 'guardrail_shared_state{instance="b"}', values: 0x130 }
      - { series: 'guardrail_overrides{instance="a"}', values: 1+0x130 }
      - { series: 'guardrail_overrides{instance="b"}', values: 1+0x30 0x99 }
    alert_rule_test:
      - eval_time: 15m
        alertname: GuardrailWorkersBlind
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: Workers cannot see their queue; have the proxy send X-Request-Start, and set request_start_header
      - eval_time: 10m
        alertname: GuardrailRulesFileBroken
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: The rules file cannot be used; mend it before the server restarts }
      - eval_time: 10m
        alertname: GuardrailRedisDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Redis cannot be used, so each server allows the whole of every rate limit" }
      - eval_time: 10m
        alertname: GuardrailStateNoLongerShared
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "Workers have begun to count alone, which multiplies every limit" }
      - eval_time: 125m
        alertname: GuardrailOverrideLeftOn
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: An override has been in force for two hours; put it in the rules, or reset it
