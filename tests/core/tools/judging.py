import pytest


def near(tensor, **tolerance):
    return pytest.approx(float(tensor), **tolerance)
