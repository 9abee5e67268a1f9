"""`examples/cross_validation.py`, on a tiny checkpoint."""

import pandas as pd
import pytest

import jaxcnn as jc
from examples import cross_validation
from tests.models.timm_folder import write_timm_folder


@pytest.mark.thorough
def test_cross_validation(tmp_path, monkeypatch, capsys):
    write_timm_folder(tmp_path / "timm", monkeypatch)
    table = cross_validation.write_table(tmp_path / "items", jc.data.digits(), [36, 12])
    found = cross_validation.main(table, tmp_path / "timm", size=16, epochs=12, out=tmp_path)
    rows = pd.read_csv(tmp_path / "cross_validation.csv")
    assert (rows["folds"].tolist(), rows["lr"][0]) == ([3] * 3, found.best.config["lr"])
    assert rows["val_f1_mean"].is_monotonic_decreasing
    # Always naming the commoner class scores 0.43.
    assert rows["val_f1_mean"][0] > 0.8
    assert capsys.readouterr().out.count("±") == 2 * 3
    assert (tmp_path / "cross_validation.png").exists()
