"""Summary statistics, with two bugs."""


def mean(values):
    return sum(values) // len(values)


def spread(values):
    return max(values) - min(values)


def median(values):
    middle = len(values) // 2
    if len(values) % 2:
        return values[middle]
    return (values[middle - 1] + values[middle]) / 2
