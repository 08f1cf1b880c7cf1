# Example rules. docs/operations.md says what to do about each. Scrape the workers as the job stocktake-workers.
groups:
  - name: stocktake
    rules:
      - alert: StocktakeWorkerDown
        expr: up{job="stocktake-workers"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The worker at {{ $labels.instance }} does not answer."

      - alert: StocktakeStalled
        expr: stocktake_worker_stalled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.worker }} worker at {{ $labels.instance }} waits for its store or the broker."

      - alert: StocktakeLagging
        expr: sum by (worker) (stocktake_worker_lag) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.worker }} store is {{ $value }} messages behind its topic."

      - alert: StocktakeRefusalFlood
        expr: >-
          sum by (worker) (increase(stocktake_worker_quarantined_total[10m])) > 20
          and
          sum by (worker) (increase(stocktake_worker_quarantined_total[10m]))
          > 0.1 * sum by (worker) (increase(stocktake_worker_stored_total[10m]))
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.worker }} workers refused {{ $value | humanize }} messages in 10 minutes."

      - alert: StocktakeMessagesSkipped
        expr: stocktake_worker_skipped_total > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} messages left the {{ $labels.worker }} topic unread."
