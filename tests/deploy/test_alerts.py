"""promtool's unit tests: each fault fires its own alert, in its own time, and no other."""

import json
import re

import yaml

from tests.deploy.tools import ROOT, run

RULES = ROOT / "helm/files/alerts.yaml"
COORDINATOR = 'job="ggufleet-coordinator", fleet="f", instance="c"'
WORKER = 'job="ggufleet-worker", fleet="f", instance="w", model_name="m"'
MODEL = f'{COORDINATOR}, model_name="m"'


def level(value):
    return f"{value}+0x60"


def growing(each_minute):
    return f"0+{each_minute}x60"


def slow_share(histogram, bound, percent):
    name = f"ggufleet_{histogram}_seconds_bucket"
    shares = {bound: 100 - percent, bound * 2: 100, "+Inf": 100}
    return {f'{name}{{{MODEL}, le="{le}"}}': growing(share) for le, share in shares.items()}


def calls(status, each_minute):
    return {f'ggufleet_requests_total{{{COORDINATOR}, status="{status}"}}': growing(each_minute)}


def workers(state, values):
    return {f'ggufleet_workers{{{COORDINATOR}, state="{state}"}}': values}


UP = f"up{{{COORDINATOR}}}"
INFO = f"ggufleet_worker_info{{{WORKER}}}"
FAILOVERS = f"ggufleet_failovers_total{{{MODEL}}}"
PREEMPTIONS = f"ggufleet_num_preemptions_total{{{WORKER}}}"
CPU = f"ggufleet_event_loop_cpu_seconds_total{{{COORDINATOR}}}"
STORE_ERRORS = f"ggufleet_session_store_errors_total{{{COORDINATOR}}}"
HEAT = f"ggufleet_gpu_temperature_celsius{{{WORKER}}}"
ONCE = "0 0 0 9+0x60"

# A sample a minute. It is near every threshold, and has one short spell of each kind of trouble.
HEALTHY = {
    UP: "1 0 1+0x60",
    INFO: "1 stale _ 1+0x60",
    FAILOVERS: ONCE,
    PREEMPTIONS: ONCE,
    STORE_ERRORS: ONCE,
    CPU: growing(48),
    HEAT: level(84),
    **workers("attached", "0 0 2+0x60"),
    **workers("unreachable", "1 1 1 0+0x60"),
    **workers("loading", level(1)),
    **calls("OK", 1000),
    **calls("INVALID_ARGUMENT", 100),
    **calls("UNAVAILABLE", 20),
    **calls("RESOURCE_EXHAUSTED", 10),
    **slow_share("time_to_first_token", 5, 4),
    **slow_share("inter_token_latency", 0.25, 4),
}

# The alert, the minute by which it fires, and what differs from health.
FAULTS = [
    ("NoCoordinator", 4, {UP: level(0)}),
    ("NoCoordinator", 4, {UP: "1 stale"}),
    ("NoWorker", 6, workers("attached", level(0))),
    ("ModelLost", 7, {INFO: "1 stale"}),
    ("WorkersLeftOut", 11, workers("unreachable", level(1))),
    ("WorkersLeftOut", 11, workers("refused", level(1))),
    ("WorkersKeepFailing", 32, {FAILOVERS: growing(1)}),
    ("CallsFail", 7, calls("INTERNAL", 5)),
    ("Overloaded", 12, calls("RESOURCE_EXHAUSTED", 15)),
    ("FirstTokenSlow", 12, slow_share("time_to_first_token", 5, 6)),
    ("TokensSlow", 12, slow_share("inter_token_latency", 0.25, 6)),
    ("KvCacheFull", 17, {PREEMPTIONS: growing(1)}),
    ("CoordinatorBusy", 16, {CPU: growing(54)}),
    ("SessionStoreFails", 7, {STORE_ERRORS: growing(1)}),
    ("GpuHot", 11, {HEAT: level(86)}),
]


def case(changes, minute, alerts):
    ever_fired = f'group by (alertname) (count_over_time(ALERTS{{alertstate="firing"}}[{minute}m]))'
    samples = [{"labels": f'{{alertname="Ggufleet{name}"}}', "value": 1} for name in alerts]
    return {
        "interval": "1m",
        "input_series": [{"series": s, "values": v} for s, v in (HEALTHY | changes).items()],
        "promql_expr_test": [
            {"expr": ever_fired, "eval_time": f"{minute}m", "exp_samples": samples}
        ],
    }


def rules():
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    return group["rules"]


def test_each_alert_fires_for_its_fault_alone_and_none_in_health(tmp_path):
    assert {rule["alert"] for rule in rules()} == {f"Ggufleet{name}" for name, _, _ in FAULTS}
    cases = [case({}, 60, []), *(case(fault, minute, [name]) for name, minute, fault in FAULTS)]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    run("promtool", "check", "rules", RULES)
    run("promtool", "test", "rules", tmp_path / "cases.yaml")


def test_each_alert_says_what_to_do_and_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    documented = re.findall(r"^\| `(Ggufleet\w+)` \| (\w+) \|", page, re.MULTILINE)
    assert documented == [(rule["alert"], rule["labels"]["severity"]) for rule in rules()]
    assert all(rule["annotations"]["action"] for rule in rules())
