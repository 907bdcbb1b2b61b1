import sys

from sam_peft import progress


def test_a_log_gets_few_lines_with_the_time_left(monkeypatch, capsys):
    clock = iter(range(0, 1000, 4))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.progress_bar("Training", 100, completed=90) as advance:
        for _ in range(10):
            advance("loss 1")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 94/100, 0:00:24 left, loss 1",
        "Training: 98/100, 0:00:08 left, loss 1",
        "Training: 100/100, 0:00:00 left, loss 1",
    ]


def test_a_terminal_gets_a_bar_that_keeps_brackets_as_text(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(progress.track("abc", "Reading [/red]")) == ["a", "b", "c"]
    shown = capsys.readouterr().err
    assert "Reading [/red]" in shown and "3/3" in shown
