# For `promtool test rules`. Each alert has series that must fire it, and series that must not.
rule_files: [../../monitoring/alerts.yaml]
tests:
  - name: format errors fire above 1%, summed over backends
    interval: 1m
    input_series:
      - {series: 'strictserve_requests_total{model="bad", task="t", backend="a", outcome="valid"}', values: 0+980x30}
      - {series: 'strictserve_requests_total{model="bad", task="t", backend="a", outcome="validation_failed"}', values: 0+6x30}
      - {series: 'strictserve_requests_total{model="bad", task="t", backend="b", outcome="output_limit"}', values: 0+14x30}
      # Plain text cannot be invalid, so it must not count towards the failure rate's denominator.
      - {series: 'strictserve_requests_total{model="bad", task="t", backend="a", outcome="text"}', values: 0+9000x30}
      - {series: 'strictserve_requests_total{model="good", outcome="valid"}', values: 0+991x30}
      - {series: 'strictserve_requests_total{model="good", outcome="validation_failed"}', values: 0+9x30}
      - {series: 'strictserve_requests_total{model="good", outcome="cancelled"}', values: 0+500x30}
      - {series: 'strictserve_requests_total{model="quiet", outcome="valid"}', values: 0+1x30}
      - {series: 'strictserve_requests_total{model="quiet", outcome="output_limit"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: StrictserveFormatErrors, eval_time: 4m}
      - alertname: StrictserveFormatErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: bad, task: t, severity: critical}
            exp_annotations: {summary: 2% of the requests to bad end with no valid value}

  - name: conflicts have an alert of their own
    interval: 1m
    input_series:
      - {series: 'strictserve_requests_total{model="narrow", task="t", outcome="valid"}', values: 0+95x30}
      - {series: 'strictserve_requests_total{model="narrow", task="t", outcome="value_conflict"}', values: 0+5x30}
      - {series: 'strictserve_requests_total{model="good", outcome="valid"}', values: 0+995x30}
      - {series: 'strictserve_requests_total{model="good", outcome="value_conflict"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: StrictserveFormatErrors, eval_time: 20m}
      - alertname: StrictserveValueConflicts
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: narrow, task: t, severity: warning}
            exp_annotations: {summary: 5% of the requests to narrow hold a fact that the schema forbids}

  - name: retries count first tries only
    interval: 1m
    input_series:
      - {series: 'strictserve_attempts_total{model="bad", attempt="first", valid="true"}', values: 0+80x30}
      - {series: 'strictserve_attempts_total{model="bad", attempt="first", valid="false"}', values: 0+20x30}
      - {series: 'strictserve_attempts_total{model="good", attempt="first", valid="true"}', values: 0+95x30}
      - {series: 'strictserve_attempts_total{model="good", attempt="first", valid="false"}', values: 0+5x30}
      - {series: 'strictserve_attempts_total{model="good", attempt="retry", valid="false"}', values: 0+30x30}
    alert_rule_test:
      - alertname: StrictserveManyRetries
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: bad, severity: warning}
            exp_annotations: {summary: 20% of the first tries of bad are not valid}

  - name: the server's failures and its refusals are told apart, and from the clients' mistakes
    interval: 1m
    input_series:
      - {series: 'strictserve_requests_total{model="broken", outcome="valid"}', values: 0+95x30}
      - {series: 'strictserve_requests_total{model="broken", outcome="backend_unavailable"}', values: 0+5x30}
      - {series: 'strictserve_requests_total{model="full", outcome="valid"}', values: 0+70x30}
      - {series: 'strictserve_requests_total{model="full", outcome="overloaded"}', values: 0+10x30}
      - {series: 'strictserve_requests_total{model="full", outcome="context_length_exceeded"}', values: 0+20x30}
    alert_rule_test:
      - alertname: StrictserveServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: broken, severity: critical}
            exp_annotations: {summary: 5% of the requests to broken fail in the server}
      - alertname: StrictserveOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: full, severity: warning}
            exp_annotations: {summary: 10% of the requests to full find its queues full}

  - name: a model with a spare backend is not down
    interval: 1m
    input_series:
      - {series: 'strictserve_replicas_ready{model="spared", backend="vllm"}', values: 0x30}
      - {series: 'strictserve_replicas_ready{model="spared", backend="llamacpp"}', values: 1x30}
      - {series: 'strictserve_replicas_ready{model="down", backend="vllm"}', values: 2 0x29}
      - {series: 'strictserve_replicas_ready{model="restarted", backend="vllm"}', values: 2x17 0 0 0 2x9}
    alert_rule_test:
      - alertname: StrictserveModelDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: down, severity: critical}
            exp_annotations: {summary: No backend of down is ready}
      - alertname: StrictserveBackendDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: spared, backend: vllm, severity: warning}
            exp_annotations: {summary: spared is being served without vllm}

  - name: a journal that is stuck, or that loses entries
    interval: 1m
    input_series:
      - {series: 'strictserve_journal_writable{instance="stuck"}', values: 1 0x9}
      - {series: 'strictserve_journal_dropped_total{instance="losing"}', values: 0 0 4x8}
      - {series: 'strictserve_journal_writable{instance="fine"}', values: 1x10}
      - {series: 'strictserve_journal_dropped_total{instance="fine"}', values: 7x10}
    alert_rule_test:
      - alertname: StrictserveJournalFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations: {summary: stuck cannot write all of its journal}
          - exp_labels: {instance: losing, severity: warning}
            exp_annotations: {summary: losing cannot write all of its journal}
