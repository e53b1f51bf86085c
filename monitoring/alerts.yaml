# Prometheus alerting rules. docs/operations.md says what to do about each.
groups:
  - name: strictserve
    rules:
      - alert: StrictserveFormatErrors
        # At least three, so that one unlucky request on a quiet server wakes nobody.
        expr: |
          sum by (model, task) (rate(strictserve_requests_total{outcome=~"validation_failed|output_limit"}[15m]))
            / sum by (model, task) (rate(strictserve_requests_total{outcome=~"valid|validation_failed|output_limit|value_conflict"}[15m]))
            > 0.01
          and sum by (model, task) (increase(strictserve_requests_total{outcome=~"validation_failed|output_limit"}[15m])) >= 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} end with no valid value"

      - alert: StrictserveValueConflicts
        # Apart from format errors, since the server is right to refuse these: it is the schema that needs widening.
        expr: |
          sum by (model, task) (rate(strictserve_requests_total{outcome="value_conflict"}[15m]))
            / sum by (model, task) (rate(strictserve_requests_total{outcome=~"valid|validation_failed|output_limit|value_conflict"}[15m]))
            > 0.01
          and sum by (model, task) (increase(strictserve_requests_total{outcome="value_conflict"}[15m])) >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} hold a fact that the schema forbids"

      - alert: StrictserveManyRetries
        expr: |
          sum by (model, task) (rate(strictserve_attempts_total{attempt="first", valid="false"}[15m]))
            / sum by (model, task) (rate(strictserve_attempts_total{attempt="first"}[15m]))
            > 0.1
          and sum by (model, task) (increase(strictserve_attempts_total{attempt="first", valid="false"}[15m])) >= 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the first tries of {{ $labels.model }} are not valid"

      - alert: StrictserveServerErrors
        # By outcome and not by status, since a stream that fails midway has already sent its 200.
        expr: |
          sum by (model) (rate(strictserve_requests_total{outcome=~"backend_unavailable|model_unusable|deadline_exceeded|internal_error"}[5m]))
            / sum by (model) (rate(strictserve_requests_total[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail in the server"

      - alert: StrictserveOverloaded
        expr: |
          sum by (model) (rate(strictserve_requests_total{outcome="overloaded"}[5m]))
            / sum by (model) (rate(strictserve_requests_total[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} find its queues full"

      - alert: StrictserveModelDown
        expr: sum by (model) (strictserve_replicas_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No backend of {{ $labels.model }} is ready"

      - alert: StrictserveBackendDown
        expr: |
          sum by (model, backend) (strictserve_replicas_ready) == 0
          and on (model) sum by (model) (strictserve_replicas_ready) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is being served without {{ $labels.backend }}"

      - alert: StrictserveJournalFailing
        expr: strictserve_journal_writable == 0 or increase(strictserve_journal_dropped_total[15m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write all of its journal"
