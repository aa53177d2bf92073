"""The limit on the number of BLAS threads."""

from kf_keras.utils import threads


def test_thread_limit_allows_all_cores_if_blas_is_not_detected(monkeypatch):
    limit_threads = threads._BlasThreadLimiter()
    limit_threads._blas = limit_threads._blas.select(internal_api="accelerate")
    monkeypatch.setattr(threads, "cpu_count", lambda: 8)
    with limit_threads() as n_allowed_threads:
        assert n_allowed_threads == 8
