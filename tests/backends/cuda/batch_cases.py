"""What a replay asks of the driver. These need the stand-in."""

import gc
import sys

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.cuda import reports
from tests.backends.cuda.driver_cases import CupyArray, Tensor, counting, cupy, torch  # noqa: F401
from tests.backends.cuda.list_cases import affine, chain, chained

# ruff: noqa: F811


def calls_of(stand_in, call):
    before = stand_in.calls.copy()
    call()
    return {n: count for n, count in (stand_in.calls - before).items() if "Ctx" not in n}


def functions_run_by(call):
    """Those of the back end that are written in Python."""
    names = []

    def see(frame, event, _):
        if event == "call" and "rooftile/backends/cuda/" in frame.f_code.co_filename:
            names.append(frame.f_code.co_name)

    sys.setprofile(see)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_a_warm_launch_and_a_warm_op_are_one_call_of_the_driver(stand_in):
    x = counting(8)
    for call in (lambda: affine.over(8)(x, 2.0, 1.0, x), lambda: ops.gelu(x)):
        for _ in range(3):
            call()
        assert calls_of(stand_in, call) == {"cuLaunchKernel": 1}
    assert {*functions_run_by(lambda: affine.over(8)(x, 2.0, 1.0, x))} <= {"current", "of_torch"}


def test_a_graph_is_one_launch_and_sets_only_the_nodes_that_change(stand_in):
    graph, x, other = rt.graph(chain), counting(8), counting(8)
    for _ in range(3):
        graph(x, 2.0, 1)
    always = {"cuGraphExecMemsetNodeSetParams": 1, "cuGraphLaunch": 1}
    assert calls_of(stand_in, lambda: graph(x, 2.0, 1)) == always
    for changed, arguments in [(1, (x, 3.0, 1)), (1, (other, 3.0, 1)), (2, (other, 3.0, 2))]:
        found = calls_of(stand_in, lambda: graph(*arguments))  # noqa: B023
        assert found == always | {"cuGraphExecKernelNodeSetParams": changed}


def test_a_dropped_graph_leaves_nothing_with_the_driver(stand_in):
    x = counting(8)
    chain(x, 2.0, 1)
    gc.collect()
    rt.synchronize()
    handles, blocks = set(stand_in.handles), set(stand_in.blocks)
    graph = rt.graph(chain)
    for _ in range(2):
        graph(x, 2.0, 1)
    assert any("graph" in each for each in stand_in.handles.values() if type(each) is dict)
    del graph
    gc.collect()
    rt.synchronize()
    kept = [stand_in.handles[handle] for handle in set(stand_in.handles) - handles]
    assert not [each for each in kept if type(each) is dict and "nodes" in each]
    assert set(stand_in.blocks) <= blocks


def test_a_graph_follows_the_caller_from_stream_to_stream(stand_in, torch):
    graph, x, streams = rt.graph(chain), counting(8), [stand_in.new_handle() for _ in range(2)]
    results = []
    for turn, torch.stream in enumerate([0, 0, *streams, streams[1], streams[0], 0]):
        results.append(graph(x, float(turn), 1))
        assert stand_in.launches[-1][0] == torch.stream
    for turn, result in enumerate(results):
        assert result.numpy().tolist() == chained(np.arange(8), turn, 1).tolist()


def test_warm_launches_keep_two_libraries_streams_in_order(stand_in, torch, cupy):
    x, out, streams = (
        Tensor(stand_in, 8),
        CupyArray(stand_in, 8),
        [stand_in.new_handle() for _ in "ab"],
    )
    for turn, pair in enumerate([(0, 0), (0, 0), (0, streams[1]), streams, (streams[0], 0)]):
        stand_in.finish()
        torch.stream, cupy.stream = pair
        stand_in.enqueue(torch.stream, [x.base], lambda: x.values.fill(turn))  # noqa: B023
        stand_in.enqueue(cupy.stream, [out.base], lambda: None)
        affine.over(8)(x, 2.0, 1.0, out)
        stand_in.enqueue(torch.stream, [x.base], lambda: None)
        stand_in.enqueue(cupy.stream, [out.base], lambda: None)
        assert (out.values == 2 * turn + 1).all()


def test_in_anothers_capture_a_graph_is_plain_launches_on_memory_of_its_own(stand_in, torch):
    graph, x, torch.stream = rt.graph(chain), counting(8), stand_in.new_handle()
    for _ in range(3):
        graph(x, 2.0, 1)
    with stand_in.capturing(torch.stream) as captured:
        result = graph(x, 5.0, 2)
    assert len(captured.work) == 3
    later, torch.stream = graph(x, 2.0, 1), 0
    touched = {stand_in.block_at(a) for addresses, _ in captured.work[1:] for a in addresses}
    assert all(block.last_use[1] == 0 for block in touched), "the later replay used its memory"
    del graph
    gc.collect()
    rt.synchronize()
    stand_in.replay(captured)
    assert result.numpy().tolist() == chained(np.arange(8), 5, 2).tolist()
    assert later.numpy().tolist() == chained(np.arange(8), 2, 1).tolist()


@pytest.mark.parametrize(
    "function",
    [
        "cuGraphAddKernelNode",
        "cuGraphInstantiateWithFlags",
        "cuGraphExecKernelNodeSetParams",
        "cuGraphLaunch",
    ],
)
def test_a_call_that_the_driver_refuses_is_raised_and_the_next_replay_is_right(
    stand_in, monkeypatch, function
):
    from tests.backends.cuda.stand_in.driver import Refused

    def refuse(*_):
        raise Refused("OUT_OF_MEMORY")

    graph, x = rt.graph(chain), counting(8)
    graph(x, 2.0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(stand_in, function, refuse)
        with pytest.raises(rt.DeviceError, match=rf"{function[:18]}\w* failed .* out of memory"):
            graph(x, 3.0, 1)
    assert graph(x, 3.0, 1).numpy().tolist() == chained(np.arange(8), 3, 1).tolist()


def test_a_program_that_never_waits_keeps_a_bounded_count_of_notes():
    x, most = counting(1), reports.layout.MAX_LAUNCHES
    for _ in range(most + 9):
        affine.over(1)(x, 1.0, 1.0, x)
    assert len(x.device._reports.ledger.notes) < most and x.numpy()[0] == most + 9


def test_dropped_memory_serves_only_its_own_stream(stand_in, torch):
    address = counting(8)._operand.memory.address
    torch.stream = stand_in.new_handle()
    elsewhere, torch.stream = counting(8), 0
    assert elsewhere._operand.memory.address != address == counting(8)._operand.memory.address
