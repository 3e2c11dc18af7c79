"""The checks behind `tests.gpu_check`. Each returns what it found, or raises."""

MIB = 1 << 20


def require(condition, finding):
    if not condition:
        raise AssertionError(finding)
    return finding
