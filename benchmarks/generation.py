"""Text generation by SmolLM2-135M-Instruct, beside transformers in float32 and llama.cpp.

    python -m benchmarks.generation [--folder FOLDER] [speed] [memory] [perplexity]

llama.cpp is measured where `llama-bench` is on the path and the `gguf` package is installed.
A folder keeps the converted files for the next run.
"""

import argparse
import functools
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = {"float32": 0.5, "bfloat16": 0.3, "int8": 0.22}
GGUF_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}
PROMPT, SHORT_PROMPT, NEW, ROUNDS = 200, 16, 24, 3
TEXT = " ".join(f"{topics['execmodel']} {topics['exceptions']} {topics['objects']}".split())

GENERATE = """
import sys
import mindlayers as ml
ml.generate(ml.load(sys.argv[1]), sys.argv[2], 24, stop_tokens=[])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@functools.cache
def original():
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


def converted(folder: Path) -> dict[str, Path]:
    paths = {storage: folder / f"{storage}.json" for storage in TARGETS}
    if not all(path.exists() for path in paths.values()):
        model = ml.interop.from_pretrained(NAME)
        for storage, path in paths.items():  # the published weights are bfloat16, so it loses none
            model.set_precision("float32", storage=storage)
            model.save(path, weights="sidecar", durable=False)
    return paths


def ids_of(model: ml.Layer, count: int) -> np.ndarray:
    ids = model["tokenizer"].predict(TEXT)["input_ids"][:, :count]
    assert ids.shape == (1, count)
    return ids


def ours(model: ml.Layer, ids: np.ndarray, count: int) -> list[float]:
    """The times at which the tokens arrive."""
    return [
        time.perf_counter() for _ in ml.generate(model, ids, count, stop_tokens=[], stream=True)
    ]


def theirs(ids: np.ndarray, count: int) -> list[float]:
    import torch

    class Clock(list):
        def put(self, _):
            self.append(time.perf_counter())

        def end(self):
            del self[0]  # the prompt

    clock, tokens = Clock(), torch.tensor(ids)
    with torch.inference_mode():
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        original().generate(
            tokens, attention_mask=torch.ones_like(tokens), streamer=clock, **options
        )
    return clock


def as_gguf(path: Path, storage: str) -> None:
    """The model's weights for `llama-bench`, which times them and reads no text."""
    import gguf

    config, kind = original().config, gguf.GGMLQuantizationType[GGUF_TYPES[storage]]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in original().named_parameters():
        values, name = weight.detach().numpy(), names.get_name(name, try_suffixes=(".weight",))
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(folder: Path, storage: str, threads: int) -> tuple[float, float] | None:
    """Its seconds for a token and for the prompt, if it is installed."""
    if shutil.which("llama-bench") is None or find_spec("gguf") is None:
        return None
    if not (path := folder / f"{storage}.gguf").exists():
        as_gguf(path, storage)
    options = f"-t {threads} -p {PROMPT} -n {NEW} -r 2 -ngl 0 -o json".split()
    done = subprocess.run(["llama-bench", "-m", path, *options], capture_output=True, check=True)
    prompt, tokens = (min(test["samples_ns"]) / 1e9 for test in json.loads(done.stdout))
    return tokens / NEW, prompt


def speed_rows(paths: dict[str, Path]):
    import torch

    models = {storage: ml.load(path) for storage, path in paths.items()}
    ids = ids_of(models["float32"], PROMPT)
    runs = {name: functools.partial(ours, model) for name, model in models.items()}
    runs["transformers"] = theirs
    for threads in 1, 2:
        ml.set_threads(threads)
        torch.set_num_threads(threads)
        prompts = race(
            {n: functools.partial(run, ids, 1) for n, run in runs.items()}, ROUNDS, 1, 0.1
        )
        gaps = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                time.sleep(0.1)
                gaps[name].append(np.diff(run(ids[:, :SHORT_PROMPT], NEW + 1)).mean())
        token = {name: statistics.median(seconds) for name, seconds in gaps.items()}
        peer = duration(token["transformers"]), duration(prompts.median("transformers"))
        yield threads, "transformers", peer[0], "", "", peer[1], "", ""
        for storage, target in TARGETS.items():
            prompt, cpp = (
                prompts.median(storage),
                llama_cpp(paths[storage].parent, storage, threads),
            )
            yield (
                threads,
                storage,
                duration(token[storage]),
                against(token[storage] / token["transformers"], target),
                f"{token[storage] / cpp[0]:.2f}" if cpp else "not installed",
                duration(prompt),
                against(prompts.ratio(storage, "transformers"), 1),
                f"{prompt / cpp[1]:.2f}" if cpp else "not installed",
            )


def memory_rows(paths: dict[str, Path]):
    """A new process loads the file, reads about 200 tokens and generates 24."""
    cache = 30 * 2 * 3 * 64 * 4 * (PROMPT + NEW)  # layers, keys and values, heads, features, bytes
    for storage, path in paths.items():
        [sidecar] = path.parent.glob(f"{path.name}.*.safetensors")
        command = [sys.executable, "-c", GENERATE, path, TEXT[:950]]
        peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
        stored = sidecar.stat().st_size
        allowed = 1.3 * stored + cache + 100e6
        sizes = (f"{size / 1e6:.0f} MB" for size in (stored, peak, allowed))
        yield storage, *sizes, against(peak / allowed, 1)


def perplexity(path: Path, count: int = 1024) -> float:
    model = ml.load(path)
    ids = ids_of(model, count)
    logits = model["network"].predict(ids)["logits"]
    return math.exp(ml.ops.cross_entropy(logits[0, :-1], ids[0, 1:]).item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "memory", "perplexity"])
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ml.use_device("cpu") as device:
        paths = converted(arguments.folder or Path(temporary))
        print(f"{NAME} on the {device.engine} engine\n")
        if "speed" in arguments.parts:
            peers = "Of transformers", "Of llama.cpp"
            headings = "Threads", "Weights", "A token", *peers, f"{PROMPT}-token prompt", *peers
            print_table(headings, speed_rows(paths))
        if "memory" in arguments.parts and sys.platform == "linux":
            print_table(("Weights", "Stored", "Peak", "Allowed", "Ratio"), memory_rows(paths))
        if "perplexity" in arguments.parts:
            exact, narrow = perplexity(paths["float32"]), perplexity(paths["int8"])
            row = f"{exact:.3f}", f"{narrow:.3f}", f"{narrow / exact - 1:+.2%} (at most +2%)"
            print("Perplexity on 1,024 tokens of Python's language reference:\n")
            print_table(("float32", "int8", "Change"), [row])


if __name__ == "__main__":
    main()
