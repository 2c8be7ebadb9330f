# Alerts on the metrics of `hvdrun --metrics`. List this file under rule_files in prometheus.yml.
groups:
  - name: hvdrun
    rules:
      - alert: HvdrunJobStalled
        expr: (hvdrun_job_stalled == 1) * on (job, instance) group_left (id, name) hvdrun_job_info
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.id }} is stalled"
          description: "hvdrun status {{ $labels.id }} names the rank that the others wait for."

      - alert: HvdrunStraggler
        expr: hvdrun_rank_straggler * on (job, instance) group_left (id, name) hvdrun_job_info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} slows job {{ $labels.id }} down"
          description: "hvdrun status {{ $labels.id }} says where its extra time goes."

      # The count is compared within one job, because the next job may serve at the same address.
      # Unlike increase(), this also counts the failures before the job's first scrape.
      - record: id:hvdrun_job_failures:total
        expr: hvdrun_job_failures_total * on (job, instance) group_left (id, name) hvdrun_job_info

      - alert: HvdrunRepeatedRestarts
        expr: >
          (id:hvdrun_job_failures:total - min_over_time(id:hvdrun_job_failures:total[30m]) >= 3)
          or (id:hvdrun_job_failures:total >= 3
              and on (job, instance) time() - hvdrun_job_start_time_seconds < 30 * 60)
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.id }} has failed {{ $value }} times in 30 minutes"
          description: "hvdrun status {{ $labels.id }} lists the cause and the cost of each failure."
