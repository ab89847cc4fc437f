# For `promtool test rules`. In each, job 1 has the fault and job 2 comes close to it.
rule_files: [../../dashboards/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: 'blutrain_job_last_step_timestamp_seconds{job_id="1", name="a"}'
        values: 0+60x10 600x30
      - series: 'blutrain_job_last_step_timestamp_seconds{job_id="2", name="b"}'
        values: 0x13 840x13 1680x13
    alert_rule_test:
      - {alertname: BluTrainJobStalled, eval_time: 25m}
      - alertname: BluTrainJobStalled
        eval_time: 27m
        exp_alerts:
          - exp_labels: {job_id: "1", name: a, severity: critical}
            exp_annotations: {summary: Job 1 (a) has taken no step for 15 minutes.}

  - interval: 1m
    input_series:
      - series: 'blutrain_job_loss{job_id="1", name="a"}'
        values: 10-0.2x35 3x24 5x30
      - series: 'blutrain_job_loss{job_id="2", name="b"}'
        values: 10-0.2x35 3x10 0.5 3x20 9x5 3x20
      - series: 'blutrain_job_diverged{job_id="3", name="c"}'
        values: 0x79 1x10
    alert_rule_test:
      - {alertname: BluTrainJobDiverged, eval_time: 65m}
      - alertname: BluTrainJobDiverged
        eval_time: 73m
        exp_alerts:
          - &rose
            exp_labels: {job_id: "1", name: a, severity: critical}
            exp_annotations: {summary: The loss of job 1 (a) has diverged.}
      - alertname: BluTrainJobDiverged
        eval_time: 81m
        exp_alerts:
          - *rose
          - exp_labels: {job_id: "3", name: c, severity: critical}
            exp_annotations: {summary: The loss of job 3 (c) has diverged.}

  - interval: 1m
    input_series:
      - series: 'blutrain_job_straggling_ratio{job_id="1", name="a"}'
        values: 0.4x20
      - series: 'blutrain_job_straggling_ratio{job_id="2", name="b"}'
        values: 0.4x7 0.1 0.4x7
    alert_rule_test:
      - {alertname: BluTrainStraggler, eval_time: 9m}
      - alertname: BluTrainStraggler
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job_id: "1", name: a, severity: warning}
            exp_annotations: {summary: One rank holds job 1 (a) up.}

  - interval: 1m
    input_series:
      - series: 'blutrain_job_last_checkpoint_timestamp_seconds{job_id="1", name="a"}'
        values: 0x200
      - series: 'blutrain_job_last_checkpoint_timestamp_seconds{job_id="2", name="b"}'
        values: 0x170 10200x30
    alert_rule_test:
      - {alertname: BluTrainNoRecentCheckpoint, eval_time: 179m}
      - alertname: BluTrainNoRecentCheckpoint
        eval_time: 185m
        exp_alerts:
          - exp_labels: {job_id: "1", name: a, severity: warning}
            exp_annotations: {summary: Job 1 (a) has saved nothing for 3 hours.}

  - interval: 1m
    input_series:
      - series: 'blutrain_job_attempts_total{job_id="1", name="a"}'
        values: 1x20 2x3 3x3 4x3 5x3
      - series: 'blutrain_job_attempts_total{job_id="2", name="b"}'
        values: 1 2x11 3x11 4x11 5x11
    alert_rule_test:
      - {alertname: BluTrainRestartLoop, eval_time: 30m}
      - alertname: BluTrainRestartLoop
        eval_time: 37m
        exp_alerts:
          - exp_labels: {job_id: "1", name: a, severity: warning}
            exp_annotations: {summary: Job 1 (a) keeps starting again.}

  - interval: 1m
    input_series:
      - {series: 'up{job="blutrain"}', values: 1 0x20}
    alert_rule_test:
      - {alertname: BluTrainCoordinatorDown, eval_time: 9m}
      - alertname: BluTrainCoordinatorDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: blutrain, severity: warning}
            exp_annotations:
              summary: The coordinator does not answer. Jobs go on, but no other alert can fire.
