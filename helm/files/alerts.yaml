# Every selector begins with `job`: the chart narrows it to one release there.
groups:
  - name: ggufleet
    rules:
      - alert: GgufleetNoCoordinator
        expr: |
          max by (fleet) (up{job="ggufleet-coordinator"}) == 0
            or absent(up{job="ggufleet-coordinator"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator answers.
          action: Read the last line of a coordinator's log, which names the cause.

      - alert: GgufleetNoWorker
        expr: min by (fleet) (ggufleet_workers{job="ggufleet-coordinator", state="attached"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A coordinator has no worker.
          action: See whether workers wait for a GPU, still load, or cannot be reached.

      - alert: GgufleetModelLost
        expr: |
          count by (fleet, model_name) (last_over_time(ggufleet_worker_info{job="ggufleet-worker"}[1h]))
            unless count by (fleet, model_name) (ggufleet_worker_info{job="ggufleet-worker"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} had workers within the hour, and has none."
          action: Read its workers' logs. If the model was retired, silence this for an hour.

      - alert: GgufleetWorkersLeftOut
        expr: |
          max by (fleet, state) (
            ggufleet_workers{job="ggufleet-coordinator", state=~"unreachable|refused"}
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Some workers are {{ $labels.state }}."
          action: Read a coordinator's log, which names each one and the reason.

      - alert: GgufleetWorkersKeepFailing
        expr: |
          sum by (fleet, model_name) (rate(ggufleet_failovers_total{job="ggufleet-coordinator"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.model_name }} have kept moving between workers."
          action: Unless an upgrade is rolling, find the worker that restarts and check its GPU.

      - alert: GgufleetCallsFail
        expr: |
          sum by (fleet) (
            rate(ggufleet_requests_total{job="ggufleet-coordinator", status=~"INTERNAL|UNAVAILABLE"}[5m])
          ) / sum by (fleet) (rate(ggufleet_requests_total{job="ggufleet-coordinator"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of calls fail through no fault of the caller.
          action: Take a request id from a coordinator's log, and follow it to the worker.

      - alert: GgufleetOverloaded
        expr: |
          sum by (fleet) (
            rate(ggufleet_requests_total{job="ggufleet-coordinator", status="RESOURCE_EXHAUSTED"}[5m])
          ) / sum by (fleet) (rate(ggufleet_requests_total{job="ggufleet-coordinator"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of calls are refused for lack of room.
          action: Add workers to the model whose requests wait.

      - alert: GgufleetFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (fleet, model_name, le) (
            rate(ggufleet_time_to_first_token_seconds_bucket{job="ggufleet-coordinator"}[5m])
          )) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model_name }} wait 5 s for a first token."
          action: If sequences wait, add workers. If not, look at prompt lengths and cache hits.

      - alert: GgufleetTokensSlow
        expr: |
          histogram_quantile(0.95, sum by (fleet, model_name, le) (
            rate(ggufleet_inter_token_latency_seconds_bucket{job="ggufleet-coordinator"}[5m])
          )) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the gaps between tokens of {{ $labels.model_name }} pass 0.25 s."
          action: Lower --mixed-batch-tokens or --max-sequences, or add workers.

      - alert: GgufleetKvCacheFull
        expr: |
          sum by (fleet, model_name) (rate(ggufleet_num_preemptions_total{job="ggufleet-worker"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model_name }} keep pausing sequences for lack of KV cache."
          action: Add workers, set --kv-type q8_0, or serve a smaller quantization.

      - alert: GgufleetCoordinatorBusy
        expr: |
          max by (fleet, instance) (rate(ggufleet_event_loop_cpu_seconds_total{job="ggufleet-coordinator"}[5m])) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A process of {{ $labels.instance }} has nearly filled its core."
          action: Add processes or a coordinator, and see that clients spread their connections.

      - alert: GgufleetSessionStoreFails
        expr: |
          sum by (fleet) (rate(ggufleet_session_store_errors_total{job="ggufleet-coordinator"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The session store fails. Calls without a session still work.
          action: Check that the store runs, takes the password, and has disk and memory left.

      - alert: GgufleetGpuHot
        expr: max by (fleet, instance) (ggufleet_gpu_temperature_celsius{job="ggufleet-worker"}) > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GPU of {{ $labels.instance }} is above 85 °C."
          action: Drain the node, whose streams will move, and have its cooling checked.
