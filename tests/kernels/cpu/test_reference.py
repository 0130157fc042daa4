"""The reference's q8_0 cache, which both back ends are held to."""

import numpy as np
import pytest

from ggufleet_kernels.reference.kv_cache import Q8_0, decode_kv, encode_kv


def test_an_element_is_stored_as_the_nearest_multiple_of_its_blocks_half_scale():
    heads = np.random.default_rng(0).normal(0, [[1e-3], [1], [300]], (3, 64)).astype(np.float32)
    stored = encode_kv(heads, Q8_0)
    scales = (np.abs(heads).reshape(3, 2, 32).max(axis=-1) / 127).astype(np.float16)
    np.testing.assert_array_equal(stored["scale"], scales)
    assert stored.nbytes == 3 * 2 * 34
    assert (np.abs(decode_kv(stored) - heads) <= np.repeat(scales, 32, axis=1) * 0.501).all()


@pytest.mark.filterwarnings("error")
def test_zeros_stay_zeros_and_nan_stays_in_its_block():
    heads = np.repeat(np.float32([0, 1e-12, 127, 127]), 32)
    heads[-1] = np.nan
    np.testing.assert_array_equal(
        decode_kv(encode_kv(heads, Q8_0)), np.repeat([0, 0, 127, np.nan], 32)
    )
