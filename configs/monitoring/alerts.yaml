# Prometheus rules for the metrics of `rsrun --metrics`. List this file under `rule_files`.
groups:
  - name: rsrun
    rules:
      - alert: JobIsStalled
        expr: rsrun_wait_seconds > 600
        labels: {severity: critical}
        annotations:
          summary: "The ranks of job {{ $labels.job_id }} have waited for {{ $value | humanizeDuration }}"
          description: "`rsrun status {{ $labels.job_id }} --stacks` shows for whom."
      - alert: JobHasStraggler
        expr: rsrun_stragglers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A rank of job {{ $labels.job_id }} keeps the others waiting"
      - alert: JobKeepsFailing
        expr: rsrun_failures_total - min_over_time(rsrun_failures_total[1h]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} has failed {{ $value }} times within an hour"
      # Only a file keeps the final values. A server ends with its job.
      - alert: JobHasFailed
        expr: rsrun_exit_code != 0 and time() - rsrun_update_time_seconds < 3600
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} has ended with exit code {{ $value }}"
      - alert: JobIsSilent
        expr: rsrun_running == 1 and time() - rsrun_update_time_seconds > 900 < 86400
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} no longer updates its metrics, so it may have been killed"
