# For promtool test rules.
rule_files: [../../../deploy/prometheus/alerts.yaml]
tests:
  - name: a stall fires when it lasts, and a short one does not
    interval: 1m
    input_series:
      - {series: 'hvdrun_job_info{instance="a", id="1", name="n"}', values: "1x20"}
      - {series: 'hvdrun_job_stalled{instance="a"}', values: "0 1 0 0 1 1 1 1 0"}
    alert_rule_test:
      - {alertname: HvdrunJobStalled, eval_time: 1m}
      - {alertname: HvdrunJobStalled, eval_time: 8m}
      - alertname: HvdrunJobStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, id: "1", name: "n"}
            exp_annotations:
              summary: Job 1 is stalled
              description: hvdrun status 1 names the rank that the others wait for.

  - name: a straggler is named with its host
    interval: 1m
    input_series:
      - {series: 'hvdrun_job_info{instance="a", id="1", name="n"}', values: "1x20"}
      - {series: 'hvdrun_rank_straggler{instance="a", rank="3", host="h"}', values: "1x6 stale"}
      - {series: 'hvdrun_rank_straggler{instance="a", rank="4", host="h"}', values: "1 1 stale"}
    alert_rule_test:
      - {alertname: HvdrunStraggler, eval_time: 8m}
      - alertname: HvdrunStraggler
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, id: "1", name: "n", rank: "3", host: h}
            exp_annotations:
              summary: Rank 3 on h slows job 1 down
              description: hvdrun status 1 says where its extra time goes.

  - name: three failures fire in half an hour, and not in two hours
    interval: 1m
    input_series:
      - {series: 'hvdrun_job_info{instance="a", id="1", name="n"}', values: "1x200"}
      - {series: 'hvdrun_job_start_time_seconds{instance="a"}', values: "0x200"}
      - {series: 'hvdrun_job_failures_total{instance="a"}', values: "0x9 1x39 2x39 3x39 4 5 6x60"}
    alert_rule_test:
      - {alertname: HvdrunRepeatedRestarts, eval_time: 100m}
      - {alertname: HvdrunRepeatedRestarts, eval_time: 131m}
      - {alertname: HvdrunRepeatedRestarts, eval_time: 170m}
      - alertname: HvdrunRepeatedRestarts
        eval_time: 135m
        exp_alerts: &three
          - exp_labels: {severity: warning, instance: a, id: "1", name: "n"}
            exp_annotations:
              summary: Job 1 has failed 3 times in 30 minutes
              description: hvdrun status 1 lists the cause and the cost of each failure.

  - name: failures before the first scrape count, and not against the next job at that address
    interval: 1m
    input_series:
      - {series: 'hvdrun_job_info{instance="a", id="1", name="n"}', values: "1x4 stale"}
      - {series: 'hvdrun_job_info{instance="a", id="2", name="n"}', values: "_x5 1x20"}
      - {series: 'hvdrun_job_start_time_seconds{instance="a"}', values: "0x4 300x20"}
      - {series: 'hvdrun_job_failures_total{instance="a"}', values: "3x4 0 1 2x18"}
    alert_rule_test:
      - {alertname: HvdrunRepeatedRestarts, eval_time: 2m, exp_alerts: *three}
      - {alertname: HvdrunRepeatedRestarts, eval_time: 15m}
