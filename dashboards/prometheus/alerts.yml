# The thresholds suit runs of hours to weeks. Most series exist only while their job runs, so a job
# that is queued or paused raises nothing.
groups:
  - name: blutrain
    rules:
      - alert: BluTrainJobStalled
        expr: time() - blutrain_job_last_step_timestamp_seconds > 15 * 60
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} ({{ $labels.name }}) has taken no step for 15 minutes."

      # A spike passes; a loss that stays half as high again as its recent best has not.
      - alert: BluTrainJobDiverged
        expr: |
          blutrain_job_diverged == 1
          or
          min_over_time(blutrain_job_loss[10m])
            > 1.5 * min_over_time(avg_over_time(blutrain_job_loss[10m])[6h:5m])
        labels: {severity: critical}
        annotations:
          summary: "The loss of job {{ $labels.job_id }} ({{ $labels.name }}) has diverged."

      - alert: BluTrainStraggler
        expr: blutrain_job_straggling_ratio >= 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One rank holds job {{ $labels.job_id }} ({{ $labels.name }}) up."

      - alert: BluTrainNoRecentCheckpoint
        expr: time() - blutrain_job_last_checkpoint_timestamp_seconds > 3 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} ({{ $labels.name }}) has saved nothing for 3 hours."

      - alert: BluTrainRestartLoop
        expr: changes(blutrain_job_attempts_total[30m]) >= 4
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} ({{ $labels.name }}) keeps starting again."

      - alert: BluTrainCoordinatorDown
        expr: up{job="blutrain"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator does not answer. Jobs go on, but no other alert can fire."
