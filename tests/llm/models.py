"""Small random models that the tests make, and the real one."""

from functools import cache

import torch
import transformers

from tests.support import REAL_MODEL

CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 48,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.12,
}


@cache
def real_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def make_llama(folder, dtype=torch.bfloat16, edit=None, shard="1GB", **config):
    """Save a model with the real tokenizer, and give it back in float64."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG | config)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    real_tokenizer().save_pretrained(folder)
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float64)


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor(ids)).logits.numpy()


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_of(model, [ids])[0, -1].argmax()))
    return ids[-count:]
