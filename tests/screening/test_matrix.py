import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from negdro import InputError, Moments, analyze
from negdro.screening import _matrix, open_matrix

RNG = np.random.default_rng(0)
X = RNG.poisson(0.5, (60, 4)).astype(np.float32)
SITES = np.repeat(["a", "b", "c"], 20)
EXPECTED = Moments.from_arrays(X[:, :3], X[:, 3], environment=SITES)


def read_moments(data, **arguments):
    opened = open_matrix(data, arguments)
    table = opened.matrix.to_table()
    return Moments.from_table(table, **opened.arguments)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize("dense_cells", [0, 10**6])
def test_a_matrix_gives_the_moments_of_its_columns(container, dense_cells, monkeypatch):
    monkeypatch.setattr(_matrix, "_MAX_DENSE_CELLS", dense_cells)
    for moments in (
        read_moments(container(X[:, :3]), target=X[:, 3], environment=SITES),
        read_moments(container(X), target=-1, environment=list(SITES)),
        read_moments(
            container(X), target="d", environment=pd.Series(SITES), covariates=list("abcd")
        ),
    ):
        np.testing.assert_allclose(moments.covariances, EXPECTED.covariances)
    assert moments.covariates == ("a", "b", "c")


@pytest.mark.parametrize("indices", [[0, 1, 2], [1, 2], [1], [0, 2]])
def test_duplicate_sparse_entries_are_summed_without_mutating_the_input(indices):
    entries = np.array([100, 100, 3, 4, 5], np.int8), [1, 1, 2, 0, 1], [0, 3, 3, 5]
    matrix = sparse.csc_array(entries, shape=(3, 3))
    block = open_matrix(matrix, {}).matrix.get_block(np.array(indices))
    expected = np.array([[0, 0, 4], [200, 0, 5], [3, 0, 0]])[:, indices]
    np.testing.assert_array_equal((block * block).toarray(), expected**2)
    assert matrix.data.tolist() == [100, 100, 3, 4, 5]


@pytest.mark.anndata
def test_anndata_uses_only_the_annotations_that_are_named(tmp_path):
    import anndata

    obs = pd.DataFrame({"site": SITES, "depth": X.sum(1) + 1}, index=map(str, range(60)))
    cells = anndata.AnnData(sparse.csr_matrix(X), obs, pd.DataFrame(index=list("abcd")))
    cells.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    for data in (cells, backed, [tmp_path / "cells.h5ad"]):
        moments = read_moments(data, target="d", environment="site")
        np.testing.assert_allclose(moments.covariances, EXPECTED.covariances)
    moments = read_moments(cells, target="d", environment="site", covariates=["a", "log(depth)"])
    assert moments.covariates == ("a", "log(depth)")
    with pytest.raises(InputError, match="Did you mean 'site'"):
        read_moments(cells, target="d", environment="sites")


@pytest.mark.anndata
def test_raw_and_dask_backed_anndata_are_loaded():
    import anndata
    import dask.array

    obs = pd.DataFrame({"site": SITES}, index=map(str, range(60)))
    var = pd.DataFrame(index=list("abcd"))
    cells = anndata.AnnData(X, obs, var)
    cells.raw = cells.copy()
    dense = dask.array.from_array(X, chunks=(20, 4))
    blocks = dense.map_blocks(sparse.csr_matrix, meta=sparse.csr_matrix((0, 0)))
    for data in (cells.raw, anndata.AnnData(dense, obs, var), anndata.AnnData(blocks, obs, var)):
        moments = read_moments(data, target="d", environment="site")
        np.testing.assert_allclose(moments.covariances, EXPECTED.covariances)
    moments = read_moments(blocks, target=3, environment=SITES)
    np.testing.assert_allclose(moments.covariances, EXPECTED.covariances)


@pytest.mark.anndata
def test_a_corrupt_anndata_file_is_rejected(tmp_path):
    (tmp_path / "bad.h5ad").write_text("text")
    with pytest.raises(InputError, match="Cannot read"):
        open_matrix(tmp_path / "bad.h5ad", {})


def test_invalid_matrices_are_rejected():
    for data, arguments, message in [
        (sparse.csr_array((10, 60_000)), {}, "over the limit of 50,000"),
        (X, {"target": X[:9, 0]}, "60 rows but target has 9"),
        (X, {"target": 4}, "there are 4 columns"),
        (X, {"covariates": list("aabc")}, "More than one column is called 'a'"),
        (X[0], {}, "must have shape"),
        (X.astype(str), {}, "numbers only"),
    ]:
        with pytest.raises(InputError, match=message):
            open_matrix(data, arguments)


def test_screening_names_the_column_that_determines_a_collinear_one():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(100, 300))
    matrix[:, :60] = matrix[:, :1] * np.arange(1, 61)  # more copies than screening keeps
    target = 3 * matrix[:, 0] + rng.normal(size=100)
    result = analyze(matrix, target=target, environment=np.arange(100) % 2)
    reasons = result.moments.omissions.columns
    [kept] = {f"x{j}" for j in range(60)} - reasons.keys()
    assert set(reasons.values()) == {f"collinear with {kept!r}"}
    assert "The column that was kept stands for" in result.summary()
