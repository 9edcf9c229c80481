import pytest

from mindlayers._compile import deferral, engines, plan


@pytest.fixture(autouse=True)
def plans_for_trifles(monkeypatch):
    """Compile a user's forward however little it does, as the models of these tests are tiny."""
    monkeypatch.setattr(deferral, "_FEW_OPS", -1)


@pytest.fixture
def small_parts(monkeypatch):
    """Split even tiny batches. The list gets the parts of each call that is split."""
    monkeypatch.setattr(engines.NumpyEngine, "part_bytes", (1, 1))
    monkeypatch.setattr(engines.CudaEngine, "part_bytes", 1)
    monkeypatch.setattr(plan, "_TINY", 0)
    calls, run = [], plan.Plan._run_in_parts

    def noted(self, *arguments):
        calls.append(arguments[-1])
        return run(self, *arguments)

    monkeypatch.setattr(plan.Plan, "_run_in_parts", noted)
    return calls
