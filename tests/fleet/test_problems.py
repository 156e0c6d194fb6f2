import rooftile as rt
from rooftile.fleet import problems


def test_a_problem_that_outgrows_the_free_memory_fails_before_it_allocates(monkeypatch):
    monkeypatch.setattr(problems, "free_memory", lambda: 2**30)
    monkeypatch.setattr(problems.Problem, "run", lambda self: None)
    assert problems.solve(problems.Problem("sum", rt.f32, (1024, 1024)), "minimal").error is None
    outcome = problems.solve(problems.Problem("sum", rt.f32, (16384, 16384)), "minimal")
    assert "needs 3.0 GiB, and this process can take 1.0 more" in outcome.error
    padded = problems.Problem("conv", rt.f32, (1, 4, 4, 1, 3), options=(("padding", 8190),))
    assert "needs 3.0 GiB" in problems.solve(padded, "minimal").error
