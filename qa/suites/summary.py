"""Prints the results of a sample, and decides whether they meet the target."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from qa.suites.definition import Explanation
from qa.suites.sample_run import CaseResult, Status

MIN_PASS_RATE = 0.9
_SLOWEST_TEST_COUNT = 3


def print_summary(
    title: str, results: Sequence[CaseResult], explanations: Sequence[Explanation]
) -> bool:
    """Return whether MIN_PASS_RATE of the tests that ran passed, and the others are explained."""
    counts = Counter(result.status for result in results)
    run_count = len(results) - counts[Status.SKIPPED]
    pass_rate = counts[Status.PASSED] / (run_count or 1)
    totals = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    print(f"{title}: {totals}; {pass_rate:.1%} of the {run_count} that ran passed")
    launch_count = sum(result.has_launch for result in results if result.status is Status.PASSED)
    print(f"  {launch_count} of the passed tests launched a kernel")
    print(f"  the tests took {sum(result.seconds for result in results):.0f} s; the slowest:")
    for result in sorted(results, key=lambda result: -result.seconds)[:_SLOWEST_TEST_COUNT]:
        print(f"    {result.seconds:.0f} s  {result.node_id}")
    skip_reasons = Counter(result.detail for result in results if result.status is Status.SKIPPED)
    for reason, count in skip_reasons.most_common():
        print(f"  {count} skipped: {reason}")

    results_by_reason = defaultdict[str, list[CaseResult]](list)
    for result in results:
        if result.status not in (Status.PASSED, Status.SKIPPED):
            reasons = (
                explanation.reason
                for explanation in explanations
                if explanation.matches_result(result.node_id, result.detail)
            )
            results_by_reason[next(reasons, "")].append(result)
    for reason, failures in sorted(results_by_reason.items(), reverse=True):
        print(f"  {len(failures)} {f'explained: {reason}' if reason else 'UNEXPLAINED'}")
        for result in failures:
            print(f"    {result.status}: {result.node_id}: {result.detail[:300]}")
    return pass_rate >= MIN_PASS_RATE and "" not in results_by_reason
