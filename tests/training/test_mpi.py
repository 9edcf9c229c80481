import pickle

import numpy as np
import pytest

from mindlayers import training as T
from tests.training import ranks, runs

X, Y = runs.data()


def without_statistics():
    return runs.trainer(model=runs.network(statistics=False))


@pytest.fixture(scope="module", params=[2, 3])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    without_statistics().fit(X, Y, batch_size=8, max_steps=4, checkpoint=folder / "from_one.json")
    done = runs.under_mpi(["-m", "tests.training.ranks", "everything"], folder, request.param)
    assert done.returncode == 0, done.stderr
    files = [folder / f"found_{rank}.pickle" for rank in range(request.param)]
    return folder, [pickle.loads(file.read_bytes()) for file in files]


@pytest.mark.parametrize("name", ranks.RUNS)
def test_many_ranks_equal_one(job, name):
    one, (weights, history) = ranks.fitted(name), job[1][0][name]
    np.testing.assert_allclose(weights, runs.weights(one.model), atol=5e-5)
    assert history == [pytest.approx(entry, 1e-4) for entry in one.history]
    for found in job[1]:
        np.testing.assert_array_equal(found[name][0], weights)
        assert found[name][1] == history


def test_every_rank_captures_its_step(job):
    assert all(found["programs", name] for found in job[1] for name in ("dropout", "batch norm"))


def test_prediction_and_evaluation_are_gathered_in_order(job):
    for found in job[1]:
        for rows, predicted in zip((1, 43), found["predicted"]):
            np.testing.assert_allclose(predicted, runs.network().predict(X[:rows]), atol=1e-6)
        assert found["evaluated"] == pytest.approx(runs.trainer().evaluate(X, Y), 1e-5)


def test_ranks_start_from_the_first_ones_weights_and_average_running_statistics(job):
    expected = 0.1 * runs.network()[0].predict(X).mean(axis=0)
    for found in job[1]:
        np.testing.assert_array_equal(found["statistics"][0], job[1][0]["statistics"][0])
        np.testing.assert_allclose(found["statistics"][1], expected, atol=1e-6)


def test_one_rank_writes_and_the_same_ranks_resume_bit_for_bit(job):
    folder = job[0]
    assert [path.name for path in folder.glob("by_rank*")] == ["by_rank_0.json"]
    assert T.Trainer.load(folder / "alone.json").step == 4
    assert (folder / "resumed.json").read_bytes() == (folder / "whole.json").read_bytes()


def test_one_script_starts_and_restarts_a_job_from_the_first_ranks_file(job):
    folder = job[0]
    assert (folder / "restarted.json").read_bytes() == (folder / "whole.json").read_bytes()
    expected = runs.weights(T.Trainer.load(folder / "whole.json").model)
    for found in job[1]:
        np.testing.assert_array_equal(found["restarted"], expected)
        assert "resume=True" in found["occupied"]
        assert found["in stages"] == (3, 0.05 / 8)


def test_a_checkpoint_resumes_under_another_number_of_ranks(job):
    moved, whole = T.Trainer.load(job[0] / "from_two.json"), without_statistics()
    assert moved.step == 9
    for trainer in (moved, whole):
        trainer.fit(X, Y, batch_size=8, epochs=2)
    np.testing.assert_allclose(runs.weights(moved.model), runs.weights(whole.model), atol=1e-5)


def test_one_rank_stops_them_all_at_the_same_step(job):
    assert {(found["stopped"], found["terminated"]) for found in job[1]} == {(3, "SystemExit: 143")}
    assert T.Trainer.load(job[0] / "term.json").step == 4


def test_bad_input_is_raised_on_every_rank(job):
    for found in job[1]:
        assert "same number of rows" in found["unequal"]
        assert "same digests of the data" in found["reordered"]
        assert all("same data on every rank" in message for message in found["sharded"])
        assert found["one bad"].startswith("InputError") and "from 0 to 2" in found["one bad"]
        assert "step 2" in found["diverged"] and "row 15 of x" in found["diverged"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fails_in_a_step", "rank 1 ends the job: OSError: the disk went away"),
        ("fails_before_fit", "rank 1 ends the job: OSError: the disk went away"),
        ("fails_before_mpi_starts", "OSError: the disk went away"),
        ("fails_once_it_has_a_trainer", "OSError: the disk went away"),
        ("nests_a_batch_norm", "batch norm inside a nested tape"),
        ("exits_between_fits", "but rank 1 has exited"),
        ("exits_once_it_knows_its_rank", "but rank 1 has exited"),
        ("saves_without_the_first", "rank 0, which writes, did not"),
        ("skips_a_norm_on_one_rank", "the same batch norms in the same order"),
        ("is_killed", "signal 9"),
    ],
)
def test_a_failing_rank_ends_the_job(name, message, tmp_path):
    done = runs.under_mpi(["-m", "tests.training.ranks", name], tmp_path)
    said = done.stdout + done.stderr
    assert done.returncode != 0 and message in said and "TIMED OUT" not in said.upper()


def test_mpi4pys_own_launcher_still_aborts_when_a_rank_exits(tmp_path):
    arguments = ["-m", "mpi4py", "-m", "tests.training.ranks", "exits_while_the_other_waits_in_mpi"]
    done = runs.under_mpi(arguments, tmp_path)
    assert done.returncode != 0 and "TIMED OUT" not in (done.stdout + done.stderr).upper()
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "name",
    ["exits_with_status_0", "exits_before_joining", "finalizes_early", "finalizes_at_the_end"],
)
def test_a_rank_that_leaves_without_an_error_is_noticed_if_it_is_early(name, tmp_path):
    done = runs.under_mpi(["-m", "mpi4py", "-m", "tests.training.ranks", name], tmp_path)
    is_early = name != "finalizes_at_the_end"
    assert (done.returncode != 0) == (" has exited" in done.stderr) == is_early


def test_ranks_divide_the_cores_that_the_job_was_given(tmp_path):
    done = runs.under_mpi(["-m", "tests.training.ranks", "on_four_cores_of_many"], tmp_path)
    assert done.returncode == 0, done.stderr
    assert pickle.loads((tmp_path / "found_1.pickle").read_bytes()) == ([2], 4)


def test_an_mpi_that_is_not_running_is_an_error_and_not_a_crash(tmp_path):
    done = runs.in_new_process(
        "import mpi4py\n"
        "mpi4py.rc.initialize = False\n"
        "try: trainer().fit(*data(), distributed=True)\n"
        "except ml.DeviceError as error: print(error)",
        tmp_path,
    )
    assert "call MPI.Init() first" in done.stdout, done.stderr


def test_distributed_without_mpiexec_is_one_rank_and_without_mpi4py_says_so(tmp_path):
    done = runs.in_new_process(
        "sys.modules['mpi4py'] = None\n"
        "try: trainer().fit(*data(), distributed=True)\n"
        "except ml.DeviceError as error: print(error)\n"
        "del sys.modules['mpi4py']\n"
        "print(trainer().fit(*data(), distributed=True) == trainer().fit(*data()), T.rank())",
        tmp_path,
    )
    assert "mindlayers[mpi]" in done.stdout and done.stdout.endswith("True 0\n"), done.stderr


def test_only_a_trainer_and_not_an_import_extends_the_exception_hook(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    done = runs.in_new_process(
        "print(sys.excepthook is sys.__excepthook__)\n"
        "trainer()\n"
        "print(sys.excepthook is sys.__excepthook__)",
        tmp_path,
    )
    assert done.stdout.split() == ["True", "False"], done.stderr
