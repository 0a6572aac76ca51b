# Sample alerting rules. They expect the scrape job to be named `customs`.
# Scrape one admin port for each data directory: its /metrics covers every process that shares it.
groups:
  - name: customs
    rules:
      - alert: CustomsDown
        expr: up{job="customs"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: CustomsProcessorsMissing
        expr: absent(customs_stage_progress_time_seconds{stage="ledger"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No processors are chaining events. They wait in the log, for as long as it keeps them.

      - alert: CustomsStageStalled
        expr: time() - max by (stage) (customs_stage_progress_time_seconds) > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.stage }} stage has stopped. The processors' /healthz says why."

      - alert: CustomsLedgerFallingBehind
        expr: >-
          max(customs_stage_lag{stage="ledger"}) > 100000
          and max(deriv(customs_stage_lag{stage="ledger"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Events arrive faster than they are chained. Add a worker before retention overtakes them.

      - alert: CustomsStageFailing
        expr: sum by (stage) (rate(customs_stage_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.stage }} stage keeps failing and trying again."

      - alert: CustomsKafkaAway
        expr: customs_kafka_away == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is recording on its own disk, and learns of no new quarantines."

      - alert: CustomsSpoolLarge
        expr: customs_spooled_events > 1000000
        labels: {severity: critical}
        annotations:
          summary: "When the disk of {{ $labels.instance }} is full, its callers will get 503."

      - alert: CustomsReloadFailed
        expr: >-
          customs_policy_reloads_total{result="refused"}
          unless customs_policy_reloads_total{result="refused"} == customs_policy_reloads_total offset 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a changed configuration, and keeps the one before."

      - alert: CustomsUpstreamFailing
        expr: >-
          sum by (route) (rate(customs_calls_total{outcome=~"unreachable|timeout|invalid"}[5m]))
          / sum by (route) (rate(customs_calls_total{outcome!="not_forwarded"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than one call in twenty to {{ $labels.route }} gets no usable answer."
