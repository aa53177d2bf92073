import pytest

from kf_keras.utils.atomic_write import write_atomically


def test_failed_write_preserves_existing_file_and_removes_temporary_file(tmp_path):
    with write_atomically(tmp_path / "output") as file:
        file.write(b"original")
    with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "output") as file:
        file.write(b"partial")
        file.write(1 / 0)
    actual = [(path.name, path.read_bytes()) for path in tmp_path.iterdir()]
    assert actual == [("output", b"original")]
