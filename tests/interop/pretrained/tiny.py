"""Folders of tiny models with random weights, as transformers saves them."""

import json

import tokenizers
import torch
import transformers
from transformers.models.bit.image_processing_pil_bit import BitImageProcessorPil
from transformers.models.convnext.image_processing_pil_convnext import ConvNextImageProcessorPil
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from tests.interop.pretrained.comparing import TEXTS

_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_BLOCKS = {**_SMALL, "intermediate_size": 16}
_WORDS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
_LABELS = {"id2label": {0: "bad", 1: "good", 2: "neither"}}
_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def words(folder):
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(set(" ".join(TEXTS).split()))]
    model = tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "[UNK]")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", eos_token="[SEP]"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def letters(folder, masked=False):
    names = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ACDOT"]
    (folder / "vocab.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)


def spectrogram(folder):
    words(folder)
    transformers.WhisperFeatureExtractor(8, chunk_length=1, hop_length=400).save_pretrained(folder)


_SPEECH = {
    **_BLOCKS,
    "conv_dim": (8, 8),
    "conv_stride": (20, 8),
    "conv_kernel": (30, 9),
    "vocab_size": 10,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
# Each has a class, its settings, what saves its preparation, and the parts to adapt with LoRA.
MODELS = {
    "distilbert": (
        "DistilBertForSequenceClassification",
        {**_SMALL, **_WORDS, **_LABELS, "hidden_dim": 16},
        words,
        "*.v_lin",
    ),
    "bert": ("BertForTokenClassification", {**_BLOCKS, **_WORDS, **_LABELS}, words, "*.value"),
    "mpnet": ("MPNetModel", {**_BLOCKS, "vocab_size": 40, "pad_token_id": 0}, words, "*.v"),
    "gpt2": ("GPT2LMHeadModel", {**_SMALL, **_WORDS, "n_positions": 32}, words, "*.c_attn"),
    "llama": (
        "LlamaForCausalLM",
        {**_BLOCKS, **_WORDS, "num_key_value_heads": 1, "tie_word_embeddings": True},
        words,
        "*.v_proj",
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {**_SMALL, **_WORDS, "num_layers": 1, "d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0},
        words,
        "*.v",
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_HALVES, **_WORDS, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 20}
        | {"decoder_start_token_id": 2, "begin_suppress_tokens": [3]},
        spectrogram,
        "*.v_proj",
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", _SPEECH, letters, "*.v_proj"),
    "wav2vec2 with a mask": (
        "Wav2Vec2ForCTC",
        {**_SPEECH, "feat_extract_norm": "layer", "do_stable_layer_norm": True},
        lambda folder: letters(folder, masked=True),
        "*.v_proj",
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], **_LABELS},
        ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained,
        "*.classifier.1",
    ),
    "vit": (
        "ViTForImageClassification",
        {**_BLOCKS, **_LABELS, "image_size": 32},
        ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained,
        "*.v_proj",
    ),
    "dinov2": (
        "Dinov2Model",
        {**_SMALL, "image_size": 48, "patch_size": 8, "drop_path_rate": 0.1},
        BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32).save_pretrained,
        "*.v_proj",
    ),
}


def saved(name, folder, **changes):
    kind, settings, prepare, _ = MODELS[name]
    cls = getattr(transformers, kind)
    torch.manual_seed(0)
    cls(cls.config_class(**{**settings, **changes})).save_pretrained(folder)
    prepare(folder)
    return folder
