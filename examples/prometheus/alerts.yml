# Alerts for a service behind guardrail. The thresholds are starting points.
# After a change, run: promtool test rules alerts_test.yml
groups:
  - name: guardrail
    rules:
      # An open breaker is half-open now and then, and stays so while its route is idle.
      - alert: GuardrailBreakerOpen
        expr: |
          guardrail_breaker_state{state="closed"} == 0
          and ignoring (state, reason)
          rate(guardrail_refusals_total{reason="circuit_open"}[5m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The breaker of {{ $labels.route }} does not close"

      - alert: GuardrailDependencyBreakerOpen
        expr: |
          guardrail_dependency_breaker_state{state="closed"} == 0
          and ignoring (state, reason)
          rate(guardrail_dependency_refusals_total{reason="circuit_open"}[5m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Calls to {{ $labels.dependency }} are being refused"

      - alert: GuardrailBreakerFlapping
        expr: increase(guardrail_breaker_transitions_total{state="closed"}[15m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "The breaker of {{ $labels.route }} keeps opening and closing"

      # Rate limits are left out: a client over its limit is not the service's trouble.
      - alert: GuardrailSheddingLoad
        expr: |
          sum without (reason) (
            rate(guardrail_refusals_total{reason=~"concurrency|queue_full|queue_timeout|overload|isolated"}[5m])
          )
          / sum without (outcome) (rate(guardrail_requests_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.route }} refuses {{ $value | humanizePercentage }} of its requests for lack of room"

      - alert: GuardrailCapNearlyFull
        expr: avg_over_time(guardrail_cap_in_flight[5m]) / guardrail_cap_limit > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The cap of {{ $labels.rule }} is nearly full"

      - alert: GuardrailWorkersBlind
        expr: guardrail_workers_blind > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Workers cannot see their queue; have the proxy send X-Request-Start, and set request_start_header"

      - alert: GuardrailRulesFileBroken
        expr: guardrail_workers_with_stale_rules > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The rules file cannot be used; mend it before the server restarts"

      - alert: GuardrailRedisDown
        expr: guardrail_workers_with_redis_down > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Redis cannot be used, so each server allows the whole of every rate limit"

      - alert: GuardrailStateNoLongerShared
        expr: guardrail_shared_state == 0 and max_over_time(guardrail_shared_state[1d]) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers have begun to count alone, which multiplies every limit"

      - alert: GuardrailOverrideLeftOn
        expr: guardrail_overrides > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "An override has been in force for two hours; put it in the rules, or reset it"
