"""Under pytest, the reward is the share of the tests that pass."""

import os


def pytest_terminal_summary(terminalreporter):
    passed, failed, broken = (len(terminalreporter.stats.get(kind, [])) for kind in ("passed", "failed", "error"))
    with open(os.environ["OFFSHOOT_REWARD_FILE"], "w") as file:
        print(passed / max(passed + failed + broken, 1), file=file)
