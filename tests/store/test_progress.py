"""Long work is never silent in a redirected log."""

import re
import time

import sbtrace
from store import progress


def test_a_log_gets_lines_with_the_rate_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_EVERY", 0.02)
    with progress.showing(True):
        for _ in progress.tracked(range(2), 6000, "Players"):
            for _ in progress.tracked(range(1), 1, "Training"):
                time.sleep(0.3)
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Players: 0 of 6,000, after 0:00:00; Training: 0 of 1")
    rate, minutes = re.match(r"Players: 1 of 6,000, (\S+) a minute, \d:(\d+):", last).groups()
    assert 0 < float(rate) <= 200
    assert int(minutes) >= 29


def test_a_lock_reports_its_training_only_if_asked(model, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(progress, "LINE_EVERY", 0.002)
    for asked in (False, True):
        sbtrace.lock(model("llama"), limit=8, epochs=1, progress=asked, out=tmp_path / str(asked))
        assert ("Training, steps: 1 of" in capsys.readouterr().err) == asked
