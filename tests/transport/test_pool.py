from gateway.transport.connector import origin_of
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.pool import Pool
from tests.support.messages import Recording
from tests.support.virtual_time import pause

A, B = origin_of("http://a"), origin_of("http://b")


def kept_in(pool, origin):
    Recording(connection := Connection())
    pool.keep(origin, connection)
    return connection


async def test_the_newest_open_connection_to_the_same_origin_is_taken():
    pool = Pool()
    older, newer, spoken_to = (kept_in(pool, A) for _ in range(3))
    spoken_to.data_received(b"HTTP/1.1 408 Request Timeout\r\n\r\n")
    assert [pool.take(origin) for origin in (B, A, A, A)] == [None, newer, older, None]


async def test_an_idle_connection_is_given_up_before_its_server_would_close_it():
    pool = Pool()
    unused = kept_in(pool, A)
    await pause(100)
    kept_in(pool, B)
    await pause(4050)
    assert not unused.is_open and pool.take(B) is None
