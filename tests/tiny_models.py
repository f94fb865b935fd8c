"""Real sentence-transformers models, small enough to build in a test with no network."""

import torch

WORDS = ["[UNK]", "[PAD]", "query", "passage", ":", "café", *"abcdefghijklmnopqrstuvwxyz"]


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def static_model(seed=0):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    weights = torch.randn(len(WORDS), 6, generator=torch.Generator().manual_seed(seed))
    return SentenceTransformer(modules=[StaticEmbedding(_tokenizer(), weights)], device="cpu")


_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2}
ARCHITECTURES = {
    "bert": _SIZES,
    "roberta": _SIZES,
    "mpnet": _SIZES,
    "albert": _SIZES | {"embedding_size": 8},
    "longformer": _SIZES | {"attention_window": 6},
    "squeezebert": _SIZES | {"embedding_size": 16},
    "qwen3": _SIZES | {"num_key_value_heads": 2, "head_dim": 8},
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_heads": 2, "n_layers": 2},
    "xlnet": {"d_model": 16, "d_inner": 16, "n_head": 2, "n_layer": 2},
    "t5": {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2},
}


def save_transformer(folder, seed=0, kind="bert", tokens=8, dtype=torch.float32):
    """A transformer of two layers."""
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    config = AutoConfig.for_model(
        kind, vocab_size=len(WORDS), pad_token_id=1, **ARCHITECTURES[kind]
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        AutoModel.from_config(config).to(dtype).save_pretrained(folder)
    PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(), pad_token="[PAD]", unk_token="[UNK]", model_max_length=tokens
    ).save_pretrained(folder)
    return str(folder)


def save_causal_model(folder, seed=0, kind="llama", positions=512):
    """A language model of bytes. Its random weights are large, so that a context matters."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    sizes = _SIZES | {"vocab_size": len(letters), "max_position_embeddings": positions}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    with torch.random.fork_rng():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **ends))
    generator = torch.Generator().manual_seed(seed)  # a saved fixture depends on these very weights
    for _, weights in sorted(model.named_parameters()):
        if weights.dim() == 2:
            weights.data.normal_(std=0.3, generator=generator)
    model.save_pretrained(folder)
    return str(folder)
