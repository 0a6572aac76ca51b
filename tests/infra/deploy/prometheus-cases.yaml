# For `promtool test rules`: all is well for 20 minutes, and then everything goes wrong.
rule_files: [../../../infra/deploy/prometheus-rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="customs"}', values: 1x20 0x30}
      - {series: 'customs_stage_progress_time_seconds{stage="ledger"}', values: 0+60x20 stale}
      - {series: 'customs_stage_progress_time_seconds{stage="deep"}', values: 0+60x20 1200x30}
      - {series: 'customs_stage_lag{stage="ledger"}', values: 10x20 200000+1000x30}
      - {series: 'customs_stage_failures_total{stage="webhook"}', values: 3x20 3+30x30}
      - {series: customs_kafka_away, values: 0x20 1x30}
      - {series: customs_spooled_events, values: 0x20 2000000x30}
      - {series: 'customs_policy_reloads_total{result="refused"}', values: _x35 1x30}
      - {series: 'customs_calls_total{route="crm",outcome="ok"}', values: 0+100x50}
      - {series: 'customs_calls_total{route="crm",outcome="timeout"}', values: 0+1x20 30+50x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - {expr: 'ALERTS{alertname="CustomsReloadFailed"}', eval_time: 55m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="CustomsDown"}', value: 1}
          - {labels: '{alertname="CustomsProcessorsMissing"}', value: 1}
          - {labels: '{alertname="CustomsStageStalled"}', value: 1}
          - {labels: '{alertname="CustomsLedgerFallingBehind"}', value: 1}
          - {labels: '{alertname="CustomsStageFailing"}', value: 1}
          - {labels: '{alertname="CustomsKafkaAway"}', value: 1}
          - {labels: '{alertname="CustomsSpoolLarge"}', value: 1}
          - {labels: '{alertname="CustomsReloadFailed"}', value: 1}
          - {labels: '{alertname="CustomsUpstreamFailing"}', value: 1}
