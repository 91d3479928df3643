from stats import mean, median, spread


def test_mean():
    assert mean([1, 2]) == 1.5


def test_spread():
    assert spread([4, 1, 9]) == 8


def test_median_of_sorted_values():
    assert median([1, 2, 3, 4]) == 2.5


def test_median_of_unsorted_values():
    assert median([9, 1, 4]) == 4
