import gc
import io
import json
import signal

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers.models import _fashion_mnist
from tests.training import runs

FIT = {"epochs": 3, "batch_size": 8, "validation": runs.data(9, seed=1)}
STOPS = (1, 5, 6, 13)  # an epoch has 6 steps


def grouped():
    model = runs.network()
    groups = [T.Group(model[0], lr=0.01), T.Group(model[4].bias, weight_decay=0)]
    return runs.trainer(T.AdamW(0.05, amsgrad=True, groups=groups, l1=1e-3), model, keep_best=True)


def half():
    trainer = runs.trainer(T.SGD(0.1, 0.9, loss_scale=T.LossScale(2.0**20, growth_interval=4)))
    trainer.model.set_precision("float16", storage="float32")
    return trainer


TRAINERS = {
    "scheduled": runs.trainer,
    "grouped": grouped,
    "half": half,
    "accumulating": lambda: runs.trainer(T.RMSprop(momentum=0.5, accumulate=4, clip_norm=0.5)),
    "plateau": lambda: runs.trainer(T.Adagrad(schedule=T.PlateauSchedule(0.5, 0, threshold=0.5))),
    "stopping": lambda: runs.trainer(patience=1, min_delta=9.0, metrics={"m": "top2_accuracy"}),
    "lbfgs": lambda: runs.trainer(T.LBFGS(max_iter=2, history_size=3, l2=0.01)),
}


def test_any_stop_resumes_to_the_same_file_in_a_new_process(tmp_path):
    for name, make in TRAINERS.items():
        make().fit(*runs.data(), **FIT, checkpoint=tmp_path / f"{name}.whole")
        for stop in STOPS:
            make().fit(
                *runs.data(), **FIT, max_steps=stop, checkpoint=tmp_path / f"{name}{stop}.json"
            )
    early = (tmp_path / "scheduled5.json").read_bytes()
    done = runs.in_new_process(
        "for path in sorted(Path().glob('*.json')):\n"
        "    T.Trainer.load(path).fit(*data(), epochs=3, batch_size=8, validation=data(9, seed=1),"
        " checkpoint=path)",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert early != (tmp_path / "scheduled.whole").read_bytes()
    for name in TRAINERS:
        whole = (tmp_path / f"{name}.whole").read_bytes()
        for stop in STOPS:
            assert (tmp_path / f"{name}{stop}.json").read_bytes() == whole, (name, stop)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_convolutional_run_resumes_exactly(threads, tmp_path):
    images = np.random.default_rng(0).random((150, 1, 28, 28), np.float32)

    def fit(trainer, steps):
        trainer.fit(images, np.arange(150) % 10, batch_size=64, max_steps=steps)
        trainer.save(tmp_path / "run.json", overwrite=True)
        return (tmp_path / "run.json").read_bytes()

    def start():
        ml.seed(0)
        return runs.trainer(model=_fashion_mnist.network())

    ml.set_threads(threads)
    try:
        whole = fit(start(), 4)
        assert fit(start(), 2) != whole == fit(T.Trainer.load(tmp_path / "run.json"), 4)
    finally:
        ml.set_threads(None)


LOOP = """
def loop(model, optimizer, stop):
    for x, y in T.batches(*data(), batch_size=8, epochs=3, start=optimizer.steps):
        if optimizer.steps == stop:
            break
        with ml.Tape(training=True) as tape:
            loss = ml.ops.cross_entropy(model(x), y)
        optimizer.step(tape.gradients(loss, model.parameters()))
        if optimizer.steps == 4:
            optimizer.lr = 0.02
    return model, optimizer
"""


def test_a_plain_loop_resumes_exactly(tmp_path):
    names = dict(vars(runs))
    exec(LOOP, names)
    for stop in (0, 7, 18):
        optimizer = T.Adam(0.05, schedule=T.CosineSchedule(20))
        T.save(tmp_path / f"{stop}.json", *names["loop"](runs.network(), optimizer, stop))
    again = "for n in (0, 7): T.save(f'{n}.json', *loop(*T.load(f'{n}.json'), 18))"
    done = runs.in_new_process(LOOP + again, tmp_path)
    assert done.returncode == 0, done.stderr
    assert len({(tmp_path / f"{stop}.json").read_bytes() for stop in (0, 7, 18)}) == 1


def test_the_trainer_is_the_plain_loop():
    trainer = runs.trainer(T.Adam(0.05), seed=3)
    trainer.fit(*runs.data(), epochs=2, batch_size=8)
    model, adam = runs.network(), T.Adam(0.05)
    ml.seed(3)
    for x, y in T.batches(*runs.data(), batch_size=8, epochs=2, seed=3):
        with ml.Tape(training=True) as tape:
            loss = ml.ops.cross_entropy(model(x), y)
        adam.step(tape.gradients(loss, model.parameters()))
    assert model.equals(trainer.model)


@pytest.mark.parametrize("kind", [ml.Tensor, ml.Parameter])
def test_tied_weights_and_optimised_inputs_keep_their_state(kind):
    first = L.Linear(2, 2)
    model, x = ml.Sequential([first, L.Linear(2, 2, weight=first.weight)]), kind([[1.0, 2.0]])
    adam, file = T.Adam(0.1), io.BytesIO()
    adam.minimize(lambda: (model(x) ** 2).sum(), [model, x])
    T.save(file, model, adam)
    file.seek(0)
    twin, twin_adam = T.load(file)
    gc.collect()  # only the optimiser holds the loaded input
    twin_x = twin_adam.parameters()[-1]
    adam.minimize(lambda: (model(x) ** 2).sum(), [model, x])
    twin_adam.minimize(lambda: (twin(twin_x) ** 2).sum(), [twin, twin_x])
    assert twin.equals(model) and twin_x.tolist() == x.tolist()


def test_a_checkpoint_is_a_model_file(tmp_path):
    trainer, path = runs.trainer(), tmp_path / "run.json.gz"
    trainer.fit(*runs.data(), checkpoint=path)
    assert ml.load(path).equals(trainer.model)
    assert T.load(path)[1].steps == 2


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).encode("utf-16"),
        lambda text: json.dumps(json.loads(text, parse_float=_as_javascript_would)).encode(),
    ],
)
def test_a_rewritten_checkpoint_resumes_alike(rewrite, tmp_path):
    path = tmp_path / "run.json"
    trainer = runs.trainer(metrics={"z": "accuracy", "a": "top2_accuracy"}, seed=2**64 - 1)
    trainer.fit(*runs.data(), **FIT, max_steps=8, checkpoint=path)
    path.write_bytes(rewrite(path.read_text()))
    assert T.Trainer.load(path).fit(*runs.data(), **FIT) == trainer.fit(*runs.data(), **FIT)


def _as_javascript_would(text):
    return int(float(text)) if float(text).is_integer() else float(text)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("name", ["grouped", "half", "lbfgs"])
def test_an_edited_run_loads_or_is_refused_cleanly(name):
    trainer, file = TRAINERS[name](), io.BytesIO()
    trainer.fit(*runs.data(), **FIT, max_steps=8)
    trainer.save(file)
    every = list(places(json.loads(file.getvalue())["extras"]))[1:]
    generator, refused = np.random.default_rng(0), 0
    for index in generator.permutation(len(every))[:60]:
        document = json.loads(file.getvalue())
        *parents, last = every[index]
        holder = document["extras"]
        for key in parents:
            holder = holder[key]
        holder[last] = [None, -1, "os.system", [], {}, 10**9][generator.integers(6)]
        try:
            loaded = T.Trainer.load(io.BytesIO(json.dumps(document).encode()), verify=False)
            loaded.fit(*runs.data(), **FIT, max_steps=9)
        except ml.MindLayersError:
            refused += 1
    assert refused > 30


def test_the_wrong_kind_of_file_is_named(tmp_path):
    path = tmp_path / "file.json"
    runs.network().save(path)
    with pytest.raises(ml.FormatError, match=r"file\.json.*found only a model"):
        T.Trainer.load(path)
    T.save(path, runs.network(), T.SGD(), overwrite=True)
    with pytest.raises(ml.FormatError, match=r"file\.json.*use training\.load"):
        T.Trainer.load(path)


def test_other_data_or_batches_are_explained():
    trainer = runs.trainer()
    trainer.fit(*runs.data(), batch_size=8, max_steps=2)
    before = runs.weights(trainer.model)
    with pytest.raises(ml.InputError, match=r"expected the 43 rows .* found 40.*new_epoch=True"):
        trainer.fit(*runs.data(40), batch_size=8)
    with pytest.raises(ml.SettingError, match=r"expected batch_size=8, found 4.*2 batches into"):
        trainer.fit(*runs.data(), batch_size=4)
    with pytest.raises(ml.SettingError, match="expected shuffle=True"):
        trainer.fit(*runs.data(), shuffle=False)
    np.testing.assert_array_equal(runs.weights(trainer.model), before)
    assert trainer.fit(*runs.data())[-1]["step"] == 6
    trainer.fit(*runs.data(), batch_size=20, max_steps=7)
    assert trainer.fit(*runs.data(40), batch_size=10, new_epoch=True)[-1]["step"] == 11


@pytest.fixture
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_finishes_the_step_and_saves(number, raised, tmp_path, interruptible):
    class Signal(T.Schedule, type="tests.Signal"):
        def factor(self, update):
            if update == 3 and armed:
                signal.raise_signal(armed.pop())
            return 1.0

    armed, handler = [number], signal.getsignal(number)
    with pytest.raises(raised):
        runs.trainer(T.Adam(schedule=Signal())).fit(*runs.data(), **FIT, checkpoint=tmp_path / "a")
    assert signal.getsignal(number) is handler
    resumed, whole = T.Trainer.load(tmp_path / "a"), runs.trainer(T.Adam())
    assert resumed.step == 4
    assert resumed.fit(*runs.data(), **FIT) == whole.fit(*runs.data(), **FIT)


def test_a_second_ctrl_c_acts_at_once(tmp_path, interruptible):
    class Impatient(T.Callback):
        def on_step(self, trainer):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        runs.trainer().fit(*runs.data(), callbacks=[Impatient()], checkpoint=tmp_path / "a")
    assert not list(tmp_path.iterdir())
