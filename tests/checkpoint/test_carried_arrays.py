import numpy as np

from jaxrl.checkpoint.carried_arrays import CarriedArrays


def test_routes_of_a_prime_length_can_be_cut_into_equal_chunks():
    carried = CarriedArrays()
    parts = [np.full((length, 3, 2), length % 256, np.uint8) for length in (1000, 31)]
    spans = [carried.add("routes", part) for part in parts]
    joined = carried.joined()["routes"]
    assert joined.shape == (2048, 3, 2)
    assert joined.dtype == np.uint8
    for part, (start, end) in zip(parts, spans, strict=True):
        np.testing.assert_array_equal(joined[start:end], part)
