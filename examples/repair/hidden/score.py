"""The same reward, for an image that has no pytest."""

import os

import test_stats

tests = [test for name, test in vars(test_stats).items() if name.startswith("test_")]
passed = 0
for test in tests:
    try:
        test()
        passed += 1
    except Exception:
        print(f"{test.__name__} failed")
with open(os.environ["OFFSHOOT_REWARD_FILE"], "w") as file:
    print(passed / len(tests), file=file)
