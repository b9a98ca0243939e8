import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpumagic import chunked, measure
from gpumagic.chunked import pieces
from tests import machine

GiB = 2**30
DTYPES = st.sampled_from([torch.float16, torch.float32, torch.float64, torch.int32])


def scrambled(data, shape, dtype):
    """A tensor of this shape whose strides are permuted and have gaps."""
    order = data.draw(st.permutations(range(len(shape))))
    gap = data.draw(st.integers(1, 2))
    base = torch.randint(
        1, 9, [gap * shape[axis] for axis in order], generator=torch.Generator().manual_seed(len(shape))
    ).to(dtype)
    return base[(slice(None, None, gap),) * len(shape)].permute([order.index(axis) for axis in range(len(shape))])


@given(
    st.data(),
    st.lists(st.integers(0, 5), max_size=4),
    DTYPES,
    st.integers(1, 600),
    st.sampled_from(["add_", "mul_", "copy_"]),
)
def test_elementwise_results_equal_the_plain_operation(data, shape, dtype, max_bytes, name):
    other = [data.draw(st.sampled_from([1, length])) for length in shape][data.draw(st.integers(0, len(shape))) :]
    a, b = (
        scrambled(data, shape, data.draw(DTYPES.filter(lambda each: each.is_floating_point))),
        scrambled(data, other, dtype),
    )
    expected = getattr(a.clone(), name)(b)
    result = (
        chunked.add_(a, b, max_bytes=max_bytes)
        if name == "add_"
        else chunked.apply_(getattr(torch.Tensor, name), a, b, max_bytes=max_bytes)
    )
    assert result is a
    assert torch.equal(a, expected)


@given(
    st.integers(0, 40),
    st.integers(1, 40),
    st.sampled_from([1.0, 2.0, 3.0]),
    st.integers(-5, 5),
    st.integers(200, 20_000),
    st.data(),
)
def test_distances_equal_the_plain_operation(rows, columns, p, diagonal, max_bytes, data):
    generator = torch.Generator().manual_seed(rows)
    x, y = (torch.randn(count, 3, generator=generator, dtype=torch.float64) for count in (rows, columns))
    plain, ones = torch.cdist(x, y, p), torch.ones(rows, columns)
    found = chunked.cdist(x, y, p=p, upper=100, lower=7, diagonal=diagonal, max_bytes=max_bytes)
    torch.testing.assert_close(found, plain + 100 * ones.triu(diagonal) + 7 * ones.tril(diagonal))
    exclude = columns > 1 and data.draw(st.booleans())
    k = data.draw(st.integers(1, columns - exclude))
    plain.diagonal().add_(torch.inf if exclude else 0)
    torch.testing.assert_close(
        chunked.nearest(x, y, k, p=p, exclude_self=exclude, max_bytes=max_bytes), tuple(plain.topk(k, largest=False))
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda a: chunked.add_(a, torch.ones(3)), "does not broadcast"),
        (lambda a: chunked.add_(a, torch.ones(2, 4, 4)), "does not broadcast"),
        (lambda a: chunked.add_(a, a.T), "shares memory"),
        (lambda a: chunked.add_(a[1:], a[:-1]), "shares memory"),
        (lambda a: chunked.add_(a[0].expand(4, 4), 1), "share memory"),
        (lambda a: chunked.add_(a, torch.ones(4, requires_grad=True)), "requires grad"),
        (lambda a: chunked.add_(a, 1, max_bytes=0), "max_bytes"),
        (lambda a: chunked.add_(a, torch.ones(4) * 1j, max_bytes=16), "can't be cast"),
        (lambda a: chunked.apply_(torch.mul, a, 2), "in-place form"),
        (lambda a: chunked.apply_(a, torch.Tensor.mul_), "comes first"),
        (lambda a: chunked.cdist(a, out=a), "shares memory"),
        (lambda a: chunked.cdist(torch.ones(3, 2), out=a), r"shape \(3, 3\)"),
        (lambda a: chunked.cdist(a, torch.ones(2, 3)), "equal features"),
        (lambda a: chunked.nearest(a, k=5), "from 1 to 4"),
    ],
)
def test_bad_operands_raise_before_the_first_write(call, words):
    a = torch.arange(16.0).view(4, 4)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        call(a)
    assert torch.equal(a, torch.arange(16.0).view(4, 4))


def test_nearest_never_builds_the_matrix():
    x = torch.randn(3000, 8)
    with measure() as report:
        chunked.nearest(x, k=2, max_bytes=2**20)
    assert report.devices["cpu"].peak - report.devices["cpu"].start < 2**20 + 3000 * 2 * 12


def test_a_long_run_shows_progress(monkeypatch, capsys):
    chunked.add_(torch.ones(64), 1, max_bytes=16)
    assert not capsys.readouterr().err
    monkeypatch.setattr(pieces, "_SECONDS_BEFORE_PROGRESS", -1)
    assert chunked.add_(torch.ones(64), 1, max_bytes=16).sum() == 128
    assert "0/16" in capsys.readouterr().err


@pytest.mark.gpus("11GiB,11GiB")
@pytest.mark.parametrize("transposed", [False, True])
def test_two_6_gib_tensors_add_across_gpus_with_under_a_tenth_extra(transposed):
    a, b = (torch.empty(40_000, 40_000, device=f"cuda:{gpu}") for gpu in range(2))
    chunked.add_(a, b.T if transposed else b)
    assert all(torch.cuda.max_memory_allocated(gpu) < 1.1 * a.nbytes for gpu in range(2))


@pytest.mark.gpus("11GiB,11GiB")
def test_32600_points_with_6_gib_already_taken():
    taken, x = torch.empty(6 * GiB, dtype=torch.uint8, device="cuda"), torch.empty(32_600, 512, device="cuda")
    assert chunked.nearest(x, k=5)[1].shape == (32_600, 5)
    assert chunked.cdist(x, device="cuda:1", upper=1e5).device.index == 1
    assert torch.cuda.max_memory_allocated(0) < taken.nbytes + GiB // 2
    assert chunked.cdist(x, upper=1e5).shape == (32_600, 32_600)


@pytest.mark.gpus
@pytest.mark.skipif(machine.on_stand_ins(), reason="stand-in GPUs compute nothing")
def test_values_across_a_gpu_and_the_cpu():
    a, b = torch.randn(300, 200), torch.randn(300, 200)
    assert torch.equal(chunked.add_(a.cuda(), b, max_bytes=4096).cpu(), a + b)
    torch.testing.assert_close(chunked.cdist(a.cuda(), b, device="cpu", max_bytes=2**16), torch.cdist(a, b))
