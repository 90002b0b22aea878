# Alert rules for Prometheus. They expect the scrape job to be named mcpwarden.
groups:
  - name: mcpwarden
    rules:
      - alert: McpwardenDown
        expr: up{job="mcpwarden"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "mcpwarden on {{ $labels.instance }} does not answer"
          description: "No agent there can reach its servers. Run `systemctl status mcpwarden`."

      # Half-open counts, or each trial would restart the wait. An operator's hold (3) does not.
      - alert: McpwardenBreakerOpen
        expr: mcpwarden_breaker_state > 0 < 3
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} is refusing calls"
          description: "Its breaker is open. `mcpwarden status {{ $labels.server }}` says why."

      - alert: McpwardenToolBreakerOpen
        expr: mcpwarden_open_tool_breakers > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} is refusing calls to some of its tools"
          description: "`mcpwarden status {{ $labels.server }}` names them."

      - alert: McpwardenServerFailed
        expr: mcpwarden_instances{state="failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} cannot be started or reached"
          description: "It is still tried from time to time. Run `mcpwarden logs {{ $labels.server }}`."

      - alert: McpwardenNeedsAuth
        expr: mcpwarden_instances{state="needs_auth"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} refuses its credentials"
          description: "Run `mcpwarden login {{ $labels.server }}`, or renew the key in its headers."

      - alert: McpwardenHighErrorRate
        expr: >
          sum without (outcome) (increase(mcpwarden_calls_total{outcome=~"error|failed"}[5m])) >= 10
          and
          sum without (outcome) (rate(mcpwarden_calls_total{outcome=~"error|failed"}[5m]))
            / sum without (outcome) (rate(mcpwarden_calls_total{outcome=~"ok|error|failed"}[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most calls to {{ $labels.server }} on {{ $labels.instance }} end in an error"
          description: "Results with isError count here, though they open no breaker. `mcpwarden tools {{ $labels.server }}` quotes the errors."

      - alert: McpwardenSymptom
        expr: mcpwarden_symptom > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} has the symptom {{ $labels.kind }}"
          description: "It runs, but serves its agents badly. `mcpwarden status {{ $labels.server }}` says how."

      - alert: McpwardenCrashLoop
        expr: sum without (kind) (increase(mcpwarden_events_total{kind=~"exited|start_failed"}[15m])) > 3.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} on {{ $labels.instance }} keeps dying"
          description: "`mcpwarden events --server {{ $labels.server }}` has each exit with its last stderr."

      - alert: McpwardenFleetFull
        expr: increase(mcpwarden_incomplete_calls_total{reason="fleet_full"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The fleet on {{ $labels.instance }} has refused calls for lack of room"
          description: "Raise max_servers or max_memory, or pin fewer servers."

      # The last server is never shed, so only it, or pinned ones, can hold the fleet here.
      - alert: McpwardenOverMemory
        expr: mcpwarden_fleet_memory_bytes > mcpwarden_fleet_max_memory_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The fleet on {{ $labels.instance }} stays over its memory budget"
          description: "`mcpwarden status` shows which server has grown. Give it a memory_limit."
