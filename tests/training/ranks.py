"""What each rank of the tests' MPI jobs runs: `python -m tests.training.ranks JOB`."""

import ctypes
import os
import pickle
import signal
import sys
from types import SimpleNamespace

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._host import threads
from tests.training import runs


def _ignoring():
    x, y = runs.data()
    y[::3] = -100
    return x, y


def _plain(optimizer=None, loss=None):
    return runs.trainer(optimizer, runs.network(statistics=False), loss)


def _tagger():
    ml.seed(0)
    model = ml.Sequential([L.Embedding(7, 4), L.Dropout(0.3), L.GRU(4, 4), L.Linear(4, 3)])
    return runs.trainer(T.SGD(0.1), model)


def _tagged():
    rows = [np.random.default_rng(n).integers(0, 7, 1 + n % 19) for n in range(43)]
    return rows, [row % 3 for row in rows]


def _batches():
    return zip(*(np.split(column, [9, 20, 23]) for column in runs.data()))


class RootOfMean(ml.Layer, type="tests.RootOfMean"):
    """A loss that is no mean over rows, with a weight of its own."""

    gain: ml.Parameter = ml.param((), init=1.0)

    def forward(self, logits, labels):
        return ml.ops.sqrt(ml.ops.cross_entropy(logits * self.gain, labels))


class Summed(ml.Layer, type="tests.Summed"):
    def forward(self, logits, labels):
        return ml.ops.cross_entropy(logits, labels, reduction="sum")


class Spread(ml.Layer, type="tests.Spread"):
    def forward(self, logits, labels):
        return ml.ops.std(logits)


def _by_row(logits, labels):
    return ml.ops.cross_entropy(logits - logits.mean(0), labels, reduction="none")


_WHOLE_SET = {"auc": "auc", "f1": "f1_micro", "spread": lambda y_true, y_score: y_score.std()}

# Each must give the same result on any number of ranks. 43 rows leave a last batch of 1, 3 or 7.
RUNS = {
    "dropout": (_plain, runs.data, 6),
    "weighted": (lambda: _plain(loss=L.CrossEntropyLoss((1.0, 3.0, 0.5))), _ignoring, 8),
    "summed": (lambda: _plain(T.SGD(0.01), L.CrossEntropyLoss(reduction="sum")), runs.data, 9),
    "held": (
        lambda: _plain(T.SGD(0.1, 0.9, accumulate=2, clip_norm=0.3, loss_scale=T.LossScale())),
        runs.data,
        7,
    ),
    "batch norm": (lambda: runs.trainer(T.SGD(0.1)), runs.data, 8),
    "own loss": (lambda: runs.trainer(T.SGD(0.1), loss=RootOfMean()), _ignoring, 8),
    "own sum": (lambda: _plain(T.SGD(0.01), Summed()), runs.data, 9),
    "own metric": (lambda: runs.trainer(T.SGD(0.1), metrics={"spread": Spread()}), runs.data, 8),
    "row weights": (lambda: _plain(T.SGD(0.1, accumulate=2)), runs.data, 8),
    "steps": (_tagger, _tagged, 8),
    "batches": (_plain, lambda: (_batches,), None),
    "whole set": (lambda: runs.trainer(T.SGD(0.1), metrics=_WHOLE_SET), _ignoring, 8),
    "row weights, own loss": (lambda: _plain(T.SGD(0.1), _by_row), runs.data, 6),
    "steps, own loss": (
        lambda: T.Trainer(_tagger().model, _by_row, T.SGD(0.1), metrics=_WHOLE_SET),
        _tagged,
        8,
    ),
    "lbfgs": (lambda: _plain(T.LBFGS(max_iter=2)), runs.data, 43),
}


# Further arguments of `fit`, for some of the runs.
_WEIGHTED = {"sample_weight": np.linspace(0, 2, 43), "class_weight": "balanced", "validation": 0.2}
_ARGUMENTS = {"row weights": _WEIGHTED, "steps": _WEIGHTED, "batches": {"validation": _batches}}
_ARGUMENTS |= {"row weights, own loss": _WEIGHTED, "steps, own loss": _WEIGHTED}


def fitted(name, **settings):
    make, data, batch_size = RUNS[name]
    trainer = make()
    settings |= {"validation": runs.data(11, seed=1), **_ARGUMENTS.get(name, {})}
    trainer.fit(*data(), epochs=2, batch_size=batch_size, **settings)
    return trainer


def _caught(work):
    try:
        work()
    except (ml.MindLayersError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


class _At(T.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer):
        if trainer.step == self.step and T.rank() == 1:
            self.action(trainer)


def everything():
    from mindlayers.training import _mpi

    _mpi.BUCKET = 30  # several buckets, for a network this small
    x, y = runs.data()
    shared, found = {"batch_size": 8, "distributed": True}, {}
    for name in RUNS:
        trainer = fitted(name, distributed=True)
        found[name] = runs.weights(trainer.model), trainer.history
        found["programs", name] = len(trainer._run_state.programs.captured)
    found["predicted"] = [
        T.predict(runs.network(), x[:rows], batch_size=5, distributed=True) for rows in (1, 43)
    ]
    found["evaluated"] = runs.trainer().evaluate(x, y, batch_size=5, distributed=True)

    trainer = runs.trainer(model=runs.network(seed=T.rank()))
    trainer.fit(x, y, batch_size=43, max_steps=1, distributed=True)
    found["statistics"] = runs.weights(trainer.model), trainer.model[1].running_mean.numpy()

    runs.trainer().fit(x, y, epochs=2, checkpoint="whole.json", **shared)
    trainer = runs.trainer()
    trainer.fit(x, y, max_steps=4, **shared)
    if T.rank() == 0:
        trainer.save("alone.json")
    trainer.fit(x, y, max_steps=5, **shared)
    trainer.save(f"by_rank_{T.rank()}.json")
    T.Trainer.load("by_rank_0.json").fit(x, y, epochs=2, checkpoint="resumed.json", **shared)
    T.Trainer.load("from_one.json").fit(x, y, max_steps=9, checkpoint="from_two.json", **shared)

    found["occupied"] = _caught(lambda: runs.trainer().fit(x, y, checkpoint="whole.json", **shared))
    own_name = "restarted.json" if T.rank() == 0 else "not/on/this/machine.json"
    for limit in {"max_steps": 4}, {"epochs": 2}, {"epochs": 2}:
        trainer = runs.trainer()
        trainer.fit(x, y, checkpoint=own_name, resume=True, **limit, **shared)
    found["restarted"] = runs.weights(trainer.model)
    for last in 2, 3:
        trainer = runs.trainer(model=runs.network(seed=T.rank()))
        for epochs in range(1, last + 1):
            trainer.optimizer.lr *= 0.5
            trainer.fit(x, y, epochs=epochs, checkpoint="stages.json", resume=True, **shared)
    found["in stages"] = trainer.epoch, trainer.optimizer.lr
    order = np.roll(np.arange(43), T.rank())
    found["reordered"] = _caught(lambda: runs.trainer().fit(x[order], y[order], **shared))

    trainer = runs.trainer()
    trainer.fit(x, y, epochs=9, callbacks=[_At(3, T.Trainer.stop)], **shared)
    found["stopped"] = trainer.step
    terminate = [_At(4, lambda _: os.kill(os.getpid(), signal.SIGTERM))]
    found["terminated"] = _caught(
        lambda: trainer.fit(x, y, epochs=9, callbacks=terminate, checkpoint="term.json", **shared)
    )
    found["unequal"] = _caught(lambda: runs.trainer().fit(*runs.data(43 + T.rank()), **shared))
    own_rows = runs.data(20 + T.rank())
    found["sharded"] = [
        _caught(lambda: trainer.evaluate(*own_rows, distributed=True)),
        _caught(lambda: T.predict(trainer.model, own_rows[0], distributed=True)),
    ]
    found["one bad"] = _caught(lambda: runs.trainer().fit(x, y + 2 * (T.rank() == 1), **shared))
    x[15] = np.nan
    found["diverged"] = _caught(lambda: runs.trainer().fit(x, y, shuffle=False, **shared))
    _report(found)


def _report(found):
    with open(f"found_{T.rank()}.pickle", "wb") as file:
        pickle.dump(found, file)


def on_cards():
    _report((runs.weights(fitted("dropout", distributed=True).model), None, None))


def on_pretended_cards():
    """The emulated card is one card without NCCL: number it by rank, and let MPI do NCCL's sums."""
    from mpi4py import MPI

    from mindlayers._backends.cuda import nccl
    from mindlayers.training import _mpi

    card, sums = [0], []

    class Communicator:
        def __init__(self, count, token, rank):
            assert (count, token, rank) == (2, b"made by rank 0", T.rank())

        def allReduce(self, source, target, count, kind, operation, stream):
            assert source == target and operation == "sum"
            values = np.ctypeslib.as_array((kind * count).from_address(target))
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
            sums.append(count)

    library = SimpleNamespace(
        NcclCommunicator=Communicator,
        get_unique_id=lambda: f"made by rank {T.rank()}".encode(),
        NCCL_FLOAT32=ctypes.c_float,
        NCCL_FLOAT64=ctypes.c_double,
        NCCL_SUM="sum",
    )
    nccl._library, nccl.card_count, nccl.card_address = (
        lambda: library,
        lambda: 2,
        lambda _: card[-1],
    )
    _mpi.use_device = lambda name, tf32: card.append(int(name.removeprefix("cuda:")))
    _report((runs.weights(fitted("dropout", distributed=True).model), card[-1], len(sums)))


def _fail(_=None):
    raise OSError("the disk went away")


def fails_in_a_step():
    try:
        runs.trainer().fit(*runs.data(), epochs=9, callbacks=[_At(1, _fail)], distributed=True)
    except OSError:
        signal.pause()  # catching the error must not leave the other rank waiting


def fails_before_fit():
    trainer = runs.trainer()
    if T.rank() == 1:
        _fail()
    trainer.fit(*runs.data(), distributed=True)


def fails_before_mpi_starts():
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        _fail()
    runs.trainer().fit(*runs.data(), distributed=True)


def fails_once_it_has_a_trainer():
    trainer = runs.trainer()
    if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
        _fail()
    trainer.fit(*runs.data(), distributed=True)


def nests_a_batch_norm():
    class Sloped(ml.Layer):
        body: ml.Layer

        def forward(self, x):
            with ml.Tape() as tape:
                y = self.body(tape.watch(x))
                total = (y * y).sum()
            return y + tape.gradients(total, x)[x][:, :3]

    runs.trainer(model=Sloped(runs.network())).fit(*runs.data(), distributed=True)


def exits_between_fits():
    trainer = runs.trainer()
    trainer.fit(*runs.data(), distributed=True)
    if T.rank() == 1:
        sys.exit(3)
    trainer.fit(*runs.data(), distributed=True)


def exits_once_it_knows_its_rank():
    if T.rank() == 1:
        sys.exit(3)
    runs.trainer().fit(*runs.data(), distributed=True)


def exits_with_status_0():
    if T.rank() == 1:
        sys.exit(0)
    runs.trainer().fit(*runs.data(), distributed=True)


def exits_before_joining():
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        runs.trainer().fit(*runs.data(), distributed=True)


def finalizes_early():
    from mpi4py import MPI

    if T.rank() == 0:
        runs.trainer().fit(*runs.data(), distributed=True)
    MPI.Finalize()


def finalizes_at_the_end():
    from mpi4py import MPI

    runs.trainer().fit(*runs.data(), distributed=True)
    if T.rank() == 0:
        MPI.Finalize()


def exits_while_the_other_waits_in_mpi():
    from mpi4py import MPI

    runs.trainer().fit(*runs.data(), distributed=True)
    if T.rank() == 1:
        sys.exit(3)
    MPI.COMM_WORLD.Barrier()


def on_four_cores_of_many():
    """As a scheduler gives a job a part of a large machine."""
    os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: {8, 9, 10, 11}
    threads.container_quota, threads._default_threads = lambda: None, lambda: 4
    seen = []
    note = _At(1, lambda _: seen.append(ml.get_threads()))
    runs.trainer().fit(*runs.data(), callbacks=[note], distributed=True)
    _report((seen, ml.get_threads()))


def skips_a_norm_on_one_rank():
    class Picky(ml.Layer):
        norm: ml.Layer

        def forward(self, x):
            return self.norm(x) if len(x) == 2 or T.rank() == 0 else x

    model = ml.Sequential([L.Linear(5, 3), Picky(L.BatchNorm1d(3))])
    runs.trainer(model=model).fit(*runs.data(), distributed=True)


def saves_without_the_first():
    trainer = runs.trainer()
    trainer.fit(*runs.data(), distributed=True)
    if T.rank() == 1:
        trainer.save("run.json")


def is_killed():
    kill = _At(1, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    runs.trainer().fit(*runs.data(), epochs=9, callbacks=[kill], distributed=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
