import random
from array import array
from collections import Counter
from itertools import takewhile

import pytest

from ggufleet_worker.kv_cache.block_pool import BlockPool
from ggufleet_worker.kv_cache.group import CachedSequence


def fill(pool, keys):
    pages = [pool.take() for _ in keys]
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    return pages


def test_a_key_depends_on_everything_before_its_page():
    keys = set()
    for first, salt in (1, b""), (2, b""), (1, b"salt"):
        sequence = CachedSequence(tokens=array("i", [first, *range(31)]), cache_salt=salt)
        sequence.extend_keys(32)
        keys.add(sequence.key_at(32))
    assert len(keys) == 3


def test_empty_pages_go_first_then_the_least_recently_used_from_their_end():
    pool = BlockPool(5)
    old, new, private = fill(pool, [b"a", b"ab"]), fill(pool, [b"x", b"xy"]), [pool.take()]
    for table in (new, old, private):
        pool.release(table)
    assert [pool.share(b"x"), pool.share(b"xy")] == new
    pool.release(new)
    assert [pool.take() for _ in range(5)] == private + old[::-1] + new[::-1]
    assert b"a" not in pool
    assert b"x" not in pool


def test_a_forgotten_block_is_the_next_to_be_taken():
    pool = BlockPool(3)
    pages = fill(pool, [b"a", b"ab", b"abc"])
    pool.release(pages)
    pool.forget(b"ab")
    assert pool.take() == pages[1]


def test_a_page_computed_again_outlives_its_older_copy():
    pool = BlockPool(3)
    pool.release(fill(pool, [b"a"]))
    pages = fill(pool, [b"a", b"ab"])
    pool.release(pages)
    pool.take()
    assert [pool.share(b"a"), pool.share(b"ab")] == pages


@pytest.mark.parametrize("seed", range(10))
def test_a_page_holds_what_its_key_says_and_has_one_writer(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    tables, contents, hits = [], {}, 0
    for _ in range(500):
        users = Counter(page for table in tables for page in table)
        assert pool.free == pool.size - len(users)
        word = bytes(rng.choices(b"ab", k=rng.randint(1, 5)))
        keys = [word[: end + 1] for end in range(len(word))]
        found = list(takewhile(pool.__contains__, keys[: rng.randint(0, len(keys))]))
        in_use = pool.count_in_use(found)
        if rng.random() < 0.1:
            pool.forget(keys[-1])
            assert keys[-1] not in pool
        elif rng.random() < 0.6 and len(keys) - in_use <= pool.free:
            hits += len(found)
            table = [pool.share(key) for key in found]
            assert [contents[page] for page in table] == found
            assert in_use == sum(page in users for page in table)
            for key in keys[len(table) :]:
                page = pool.take()
                assert page not in users
                assert page not in table
                table.append(page)
                contents[page] = key
                if rng.random() < 0.8:
                    pool.publish(page, key)
            tables.append(table)
        elif tables:
            pool.release(tables.pop(rng.randrange(len(tables))))
    for table in tables:
        pool.release(table)
    assert hits
    assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))
