"""With `freezing`, `cpu` packs each weight once."""

import gc

import pytest
import torch

import pto_inductor
from pto_inductor.targets.cpu import frozen


def model_and_input(rows=37):
    return torch.nn.Sequential(torch.nn.Linear(300, 211), torch.nn.ReLU()).eval(), torch.randn(rows, 300)


def compiled(model, freezing):
    return torch.compile(model, backend="pto", options={"strict": True, "preload": 0, "freezing": freezing})


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("rows", [37, 150])
def test_only_a_frozen_model_misses_a_change_that_torch_cannot_see(rows):
    model, x = model_and_input(rows)
    plain, fast, before = compiled(model, False), compiled(model, True), model(x)
    with pto_inductor.explain() as report:
        torch.testing.assert_close([plain(x), fast(x)], [before, before])
    assert sum(kernel.launches for kernel in report.kernels) == 2
    model[0].weight.data.neg_()
    for _ in range(2):  # the second call is a script's
        torch.testing.assert_close([plain(x), fast(x)], [model(x), before])


def test_weights_that_are_loaded_or_replaced_are_packed_again():
    (model, x), (other, _) = model_and_input(), model_and_input()
    fast = compiled(model, True)
    fast(x)
    torch.testing.assert_close(compiled(other, True)(x), other(x))  # the two share a graph
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))
    model[0].weight.data = torch.randn(211, 300) / 20
    torch.testing.assert_close(fast(x), model(x))


def test_packed_weights_go_with_their_model():
    model, x = model_and_input()
    compiled(model, True)(x)
    key = id(model[0].weight)
    assert key in frozen._panels
    del model
    torch.compiler.reset()
    gc.collect()
    assert key not in frozen._panels


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_the_graph_writes_to_is_not_frozen(mode):
    def edit(x, weight, other):
        before = (x @ weight.T).relu() @ other
        weight[torch.tensor([1, 9])] = x[:2]
        return before, (x @ weight.T).relu()

    x, weight, other = torch.randn(37, 300), torch.randn(211, 300) / 20, torch.randn(211, 50) / 20
    given = torch.nn.Parameter(weight.clone()), torch.nn.Parameter(other)
    with mode():
        torch.testing.assert_close(
            compiled(edit, True)(x, *given), edit(x, weight, other), atol=1e-3, rtol=1e-4
        )
    assert [id(each) in frozen._panels for each in given] == [False, True]
