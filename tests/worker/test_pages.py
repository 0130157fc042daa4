import random
from collections import Counter

import pytest

from ggufleet_worker.kv_cache.page_pool import PagePool, page_key


def fill(pool, keys):
    pages = [pool.take() for _ in keys]
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    return pages


def test_a_key_depends_on_everything_before_its_page():
    assert page_key(page_key(b"", b"a"), b"c") != page_key(page_key(b"", b"b"), b"c")


def test_empty_pages_go_first_then_the_least_recently_used_from_their_end():
    pool = PagePool(5)
    old, new, private = fill(pool, [b"a", b"ab"]), fill(pool, [b"x", b"xy"]), [pool.take()]
    for table in (new, old, private):
        pool.release(table)
    pool.share(pool.find([b"x", b"xy"]))
    pool.release(new)
    assert [pool.take() for _ in range(5)] == private + old[::-1] + new[::-1]
    assert pool.find([b"a"]) == pool.find([b"x"]) == []


def test_a_search_ends_at_the_first_miss():
    pool = PagePool(3)
    pages = fill(pool, [b"a", b"ab", b"abc"])
    pool.forget(b"ab")
    assert pool.find([b"a", b"ab", b"abc"]) == pages[:1]


def test_a_page_computed_again_outlives_its_older_copy():
    pool = PagePool(3)
    pool.release(fill(pool, [b"a"]))
    pages = fill(pool, [b"a", b"ab"])
    pool.release(pages)
    pool.take()
    assert pool.find([b"a", b"ab"]) == pages


@pytest.mark.parametrize("seed", range(10))
def test_a_page_holds_what_its_key_says_and_has_one_writer(seed):
    rng, pool = random.Random(seed), PagePool(12)
    tables, contents, hits = [], {}, 0
    for _ in range(500):
        users = Counter(page for table in tables for page in table)
        assert pool.free == pool.size - len(users)
        word = bytes(rng.choices(b"ab", k=rng.randint(1, 5)))
        keys = [word[: end + 1] for end in range(len(word))]
        table = pool.find(keys[: rng.randint(0, len(keys))])
        assert [contents[page] for page in table] == keys[: len(table)]
        assert pool.count_in_use(table) == sum(page in users for page in table)
        if rng.random() < 0.1:
            pool.forget(keys[-1])
            assert len(pool.find(keys)) < len(keys)
        elif rng.random() < 0.6 and len(keys) - pool.count_in_use(table) <= pool.free:
            hits += len(table)
            pool.share(table)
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
