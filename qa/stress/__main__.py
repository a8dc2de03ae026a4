import argparse
import random
import sys
import tempfile
from pathlib import Path

from cudagate.util.errors import CudagateError
from qa.stress.invalid_inputs import check_malicious_files
from qa.stress.kill_recovery import kill_cold_build, kill_commands
from qa.stress.large_inputs import verify_huge_wheel, verify_many_wheels
from support.sample_project import SampleProject, SampleProjectError

SCENARIOS = ("huge", "many", "refusals", "kills", "cold")


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s stress --")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(SCENARIOS)}")
    parser.add_argument("--kills", type=int, default=3, help="kill count per command (default: 3)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_args()
    if unknown_scenarios := set(args.parts) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown_scenarios.pop()!r}")
    print(f"seed {args.seed}", flush=True)
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory(prefix="cudagate-stress-") as directory_name:
        temp_directory = Path(directory_name)
        baseline = SampleProject.from_template(temp_directory / "sound")
        if args.parts != ["refusals"]:
            baseline.run_cli("run")
        scenarios = {
            "huge": verify_huge_wheel(baseline, temp_directory),
            "many": verify_many_wheels(baseline, temp_directory),
            "refusals": check_malicious_files(temp_directory),
            "kills": kill_commands(baseline, temp_directory, rng, args.kills),
            "cold": kill_cold_build(temp_directory, rng, args.kills),
        }
        outcomes = []
        for scenario in args.parts or SCENARIOS:
            for message, passed in scenarios[scenario]:
                print(f"{'ok    ' if passed else 'FAILED'}  {message}", flush=True)
                outcomes.append(passed)
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    return int(not all(outcomes))


try:
    sys.exit(main())
except (SampleProjectError, CudagateError) as error:
    sys.exit(str(error))
