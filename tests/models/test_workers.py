import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sam_peft.models.sam.precision import INTEGERS, autocast
from sam_peft.models.sam.workers import side_by_side


def threads_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(
    ("threads", "most", "shares"),
    [
        (1, 8, [1, 1, 1]),
        (2, 8, [1, 1, 1, 1, 2]),
        (2, 1, [2, 2]),
        (4, 8, [1, 1, 1, 1, 2, 2]),
        (6, 4, [2, 2, 2, 6]),
        (2, 8, []),
    ],
    indirect=["threads"],
)
def test_items_come_in_order_and_share_out_the_threads(threads, most, shares):
    made = side_by_side(lambda item: (item, torch.get_num_threads()), range(len(shares)), most)
    assert list(made) == list(enumerate(shares))
    assert torch.get_num_threads() == threads_of_a_new_thread() == threads


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_workers_run_at_once_in_the_precision_of_the_caller(threads):
    layer, meeting = torch.nn.Linear(3, 3), threading.Barrier(2, timeout=60)

    def work(rows):
        meeting.wait()
        return layer(rows)

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        made = list(side_by_side(work, torch.ones(2, 1, 3), 2))
    assert [(one.dtype, one.requires_grad) for one in made] == [(torch.bfloat16, False)] * 2


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_workers_multiply_in_integers_if_the_caller_does(threads):
    with autocast(torch.device("cpu"), "int8"):
        assert list(side_by_side(lambda _: INTEGERS.get(), [0, 1], 2)) == [True, True]


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_an_error_reaches_the_caller_and_the_threads_come_back(threads):
    with pytest.raises(ZeroDivisionError):
        list(side_by_side(lambda number: 1 / number, [1, 0, 2, 3], 2))
    assert threads_of_a_new_thread() == 2
