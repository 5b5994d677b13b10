"""`plain_nursery` raises one exception, and never hides a Ctrl-C behind another."""

import pytest
import trio

from kandev_trio.support.tasks import plain_nursery


async def raise_when_cancelled(error):
    try:
        await trio.sleep_forever()
    finally:
        raise error


async def test_a_ctrl_c_that_follows_another_exception_comes_out_as_itself():
    with pytest.raises(KeyboardInterrupt) as raised:
        async with plain_nursery() as nursery:
            nursery.start_soon(raise_when_cancelled, KeyboardInterrupt())
            raise LookupError("first")
    assert raised.value.__notes__ == ["Also raised: LookupError('first')"]


async def test_of_two_errors_the_first_comes_out_and_names_the_other():
    with pytest.raises(LookupError) as raised:
        async with plain_nursery() as nursery:
            nursery.start_soon(raise_when_cancelled, ValueError("second"))
            raise LookupError("first")
    assert raised.value.__notes__ == ["Also raised: ValueError('second')"]
