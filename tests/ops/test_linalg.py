"""What op_db's small, well-conditioned samples leave out: size, rank, scale and failure."""

import pytest
import torch
from torch import linalg

from tests.support import assert_matches_cpu


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def on_device(function, *args, **kwargs):
    torch.tpu.reset_stats()
    results = function(*(x.to("tpu") for x in args), **kwargs)
    assert torch.tpu.stats()["fallbacks"] == {}
    return [x.cpu() for x in results]


def assert_near(actual, expected, ulps=100):
    """In units of the dtype's precision at the size of the largest element."""
    bound = ulps * torch.finfo(expected.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def assert_orthonormal(q):
    assert_near(q.mH @ q, torch.eye(q.shape[-1], dtype=q.dtype))


MATRICES = {
    "large": randn(150, 131),
    "tall": randn(50_000, 3),
    "wide complex": randn(7, 20, dtype=torch.complex128),
    "rank 2": randn(9, 2) @ randn(2, 9),
    "ones": torch.ones(9, 9),
    "zeros": torch.zeros(9, 9),
    "graded": randn(9, 9) * torch.logspace(0, -12, 9),
    "huge": randn(9, 9) * 1e30,
    "tiny": randn(9, 9) * 1e-25,
}
each_matrix = pytest.mark.parametrize("a", MATRICES.values(), ids=MATRICES)


@each_matrix
def test_svd(a):
    u, s, vh = on_device(linalg.svd, a, full_matrices=False)
    assert_near(s, linalg.svdvals(a))
    assert_near((u * s) @ vh, a)
    assert_orthonormal(u)
    assert_orthonormal(vh.mH)


@each_matrix
def test_qr(a):
    q, r = on_device(linalg.qr, a)
    assert_near(q @ r, a)
    assert_orthonormal(q)
    assert torch.equal(r, r.triu())


@each_matrix
def test_eigh(a):
    square = a[: min(a.shape), : min(a.shape)]
    hermitian = square + square.mH
    values, vectors = on_device(linalg.eigh, hermitian.tril())
    assert_near(values, linalg.eigvalsh(hermitian))
    assert_near((vectors * values) @ vectors.mH, hermitian)
    assert_orthonormal(vectors)


def test_eigenvectors_do_not_drift_with_size():
    a = randn(300, 300)
    _, vectors = on_device(linalg.eigh, a + a.T)
    assert_near(vectors.T @ vectors, torch.eye(300), ulps=20)


@pytest.mark.parametrize("shape", [(2, 300, 300), (140, 270), (270, 140)])
def test_lu_over_several_panels_picks_lapacks_pivots(shape):
    assert_matches_cpu(linalg.lu_factor, randn(*shape, dtype=torch.float64))


def test_info_names_the_first_zero_pivot():
    batch = torch.stack([torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3)])
    assert_matches_cpu(linalg.lu_factor_ex, batch)
    assert_matches_cpu(linalg.slogdet, batch)


@pytest.mark.parametrize("upper", [False, True])
def test_info_names_the_first_indefinite_minor(upper):
    batch = torch.diag_embed(torch.tensor([[1.0, 2, 3], [1, -1, 3], [0, 1, 1], [1, 1, 0]]))
    batch = torch.cat([batch, torch.tensor([[[1.0, 2, 0], [2, 1, 0], [0, 0, 1]]])])
    factors, info = on_device(linalg.cholesky_ex, batch, upper=upper)
    assert info.tolist() == [0, 2, 1, 3, 2]
    assert_near(factors[0], batch[0].sqrt())


@pytest.mark.parametrize(
    "function",
    [
        linalg.cholesky,
        linalg.inv,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.cholesky_ex(a, check_errors=True),
        lambda a: linalg.inv_ex(a, check_errors=True),
    ],
)
def test_a_singular_matrix_raises_at_the_call(function):
    with pytest.raises(linalg.LinAlgError):
        function(torch.ones(3, 3, device="tpu"))


def test_svd_of_nan_raises():
    with pytest.raises(linalg.LinAlgError, match="non-finite"):
        linalg.svdvals(torch.full((3, 3), float("nan"), device="tpu")).cpu()


def test_least_squares_of_deficient_rank_has_the_least_norm():
    a = randn(6, 2, dtype=torch.float64) @ randn(2, 4, dtype=torch.float64)
    assert_matches_cpu(lambda a, b: linalg.lstsq(a, b, driver="gelsd"), a, randn(6, 3, dtype=torch.float64))


def test_matrix_exp_scales_each_matrix_by_its_own_norm():
    a = randn(4, 4, dtype=torch.float64)
    assert_matches_cpu(linalg.matrix_exp, torch.stack([a * 0, a * 1e-3, a, (a - a.T) * 100]))


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_ffts_over_more_dimensions_than_xla_takes_at_once(name):
    transform = getattr(torch.fft, name)
    assert_matches_cpu(lambda x: transform(x, dim=(4, 0, 2, 1), norm="ortho"), randn(2, 3, 4, 2, 5))
