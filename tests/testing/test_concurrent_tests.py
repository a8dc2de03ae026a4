"""Under pytest-xdist, a trace event belongs to the test of its own worker."""

import json

from cudagate.testing.outcomes import parse_suite_run


def test_a_fault_does_not_fail_a_test_that_runs_at_the_same_time():
    test_events = [
        {
            "event": event,
            "name": name,
            "worker": worker,
            "status": status,
            "detail": "",
            "at": offset,
        }
        for event, status, offset in (("start", "", 0), ("end", "passed", 9), ("close", "", 9))
        for name, worker in (("test_faulty", "gw0"), ("test_valid", "gw1"))
    ]
    fault = {"kind": "fault", "check": "data-race", "message": "a race", "worker": "gw0"}
    launch = {"kind": "launch", "kernel": "scale", "worker": "gw1"}
    report = {
        "status": 0,
        "log": "",
        "junit": "",
        "events": "\n".join(map(json.dumps, test_events)),
        "trace": [[0, json.dumps(fault), 1], [5, json.dumps(launch), 3]],
    }
    run = parse_suite_run(report, (), timeout=60)
    statuses = {case.name: case.status for case in run.cases}
    assert (statuses, run.launch_count) == ({"test_faulty": "failed", "test_valid": "passed"}, 3)
