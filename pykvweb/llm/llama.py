"""The Llama family, SmolLM2 among it, with the hub's field and tensor names."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pykvweb.errors import ModelError
from pykvweb.llm.builder import Builder
from pykvweb.llm.config import Config
from pykvweb.llm.scaling import RopeScaling
from pykvweb.llm.weights import Stack
from pykvweb.planner import Operation, Turn
from pykvweb.rope import Rope


@dataclass(frozen=True)
class Llama:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool
    rope_scaling: RopeScaling | None = None

    @classmethod
    def from_config(cls, config: Config) -> "Llama":
        config.require("hidden_act", "silu")
        config.require("attention_bias", False)
        config.require("mlp_bias", False)
        config.require("rope_interleaved", False)
        config.require("quantization_config", None)
        rope = config.section("rope_scaling", "rope_parameters")
        for section in (config, rope):
            section.require("partial_rotary_factor", 1)
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        model = cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden,
            intermediate_size=config.integer("intermediate_size"),
            num_hidden_layers=config.integer("num_hidden_layers", high=1024),
            num_attention_heads=heads,
            num_key_value_heads=config.integer("num_key_value_heads", heads),
            head_dim=config.integer("head_dim", hidden // heads),
            max_position_embeddings=config.integer("max_position_embeddings", 2048),
            rms_norm_eps=config.positive("rms_norm_eps", 1e-6),
            rope_theta=rope.positive("rope_theta", config.positive("rope_theta", 10000.0)),
            tie_word_embeddings=bool(config.get("tie_word_embeddings", False)),
            rope_scaling=RopeScaling.from_config(rope),
        )
        if heads % model.num_key_value_heads or model.head_dim % 2:
            raise ModelError(
                "config.json: num_attention_heads must be a multiple of num_key_value_heads, and head_dim even"
            )
        return model

    def stacks(self) -> dict[str, Stack]:
        hidden, inner = self.hidden_size, self.intermediate_size
        q_rows, kv_rows = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        stacks = {
            "embed": Stack({"model.embed_tokens.weight": self.vocab_size}, hidden),
            "norm": Stack({"model.norm.weight": hidden}),
        }
        if not self.tie_word_embeddings:
            stacks["head"] = Stack({"lm_head.weight": self.vocab_size}, hidden)
        for i in range(self.num_hidden_layers):
            at = f"model.layers.{i}"
            qkv = {f"{at}.self_attn.{x}_proj.weight": q_rows if x == "q" else kv_rows for x in "qkv"}
            stacks |= {
                f"{i}.attention_norm": Stack({f"{at}.input_layernorm.weight": hidden}),
                f"{i}.qkv": Stack(qkv, hidden),
                f"{i}.o": Stack({f"{at}.self_attn.o_proj.weight": hidden}, q_rows),
                f"{i}.mlp_norm": Stack({f"{at}.post_attention_layernorm.weight": hidden}),
                f"{i}.gate": Stack({f"{at}.mlp.gate_proj.weight": inner}, hidden),
                f"{i}.up": Stack({f"{at}.mlp.up_proj.weight": inner}, hidden),
                f"{i}.down": Stack({f"{at}.mlp.down_proj.weight": hidden}, inner),
            }
        return stacks

    @property
    def operation(self) -> Operation:
        return Operation(self.num_attention_heads, scale=self.head_dim**-0.5, rope=Turn(self.head_dim))

    @property
    def frequencies(self) -> NDArray[np.float64]:
        plain = Rope(self.rope_theta).frequencies(self.head_dim)
        return self.rope_scaling.applied(plain) if self.rope_scaling else plain

    def body(self, build: Builder, attend: Callable[[int], None]) -> None:
        """From token ids to the residual stream, `x`. `attend(layer)` turns `qkv` into `out`."""
        build.embed("embed", "x")
        for i in range(self.num_hidden_layers):
            build.linear("x", f"{i}.qkv", "qkv", norm=(f"{i}.attention_norm", self.rms_norm_eps))
            attend(i)
            build.linear("out", f"{i}.o", "x", add=True)
            build.linear("x", f"{i}.gate", "inner", norm=(f"{i}.mlp_norm", self.rms_norm_eps), up=f"{i}.up")
            build.linear("inner", f"{i}.down", "x", add=True)

    def head(self, build: Builder, x_tokens: int) -> None:
        """From the leading tokens of `x` to `logits`."""
        weight = "embed" if self.tie_word_embeddings else "head"
        build.linear("x", weight, "logits", norm=("norm", self.rms_norm_eps), x_tokens=x_tokens)
