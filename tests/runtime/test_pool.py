import pytest

from rooftile.runtime.pool import Pool, size_class


class Driver:
    def __init__(self, capacity):
        self.capacity, self.live, self.calls = capacity, [], 0

    def allocate(self, size):
        self.calls += 1
        if sum(map(len, self.live)) + size > self.capacity:
            raise MemoryError
        self.live.append(bytearray(size))
        return self.live[-1]

    def free(self, block):
        self.live = [other for other in self.live if other is not block]


def test_a_size_class_holds_the_request_and_wastes_little():
    for nbytes in [*range(5000), *(2**k + d for k in range(12, 40) for d in (-1, 0, 1))]:
        assert nbytes <= size_class(nbytes) <= max(nbytes + 256, nbytes * 9 // 8)
        assert size_class(size_class(nbytes)) == size_class(nbytes)


def test_a_returned_block_is_reused_without_the_driver():
    driver = Driver(1 << 20)
    pool = Pool(driver.allocate, driver.free, 1 << 20)
    first = pool.take(1000)
    pool.give(first, 1000)
    assert pool.take(1020) is first
    assert pool.take(1020) is not first
    assert driver.calls == 2


def test_idle_blocks_make_room_before_a_request_fails():
    driver = Driver(4096)
    pool = Pool(driver.allocate, driver.free, 1 << 20)
    pool.give(pool.take(3000), 3000)
    assert len(pool.take(2048)) == 2048
    with pytest.raises(MemoryError):
        pool.take(4096)


def test_idle_memory_past_the_limit_is_freed_when_more_is_needed():
    driver = Driver(1 << 20)
    pool = Pool(driver.allocate, driver.free, 1024)
    for nbytes in (512, 2048, 4096):
        pool.give(pool.take(nbytes), nbytes)
    assert sorted(map(len, driver.live)) == [512, 4096]
