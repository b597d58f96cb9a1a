"""`nn.MultiheadAttention` with its projections as linear layers of their own, which can then be quantized."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from fastbin.errors import FastbinError
from fastbin.layers.tracing import TracedWhole

_PACKED = {"in_proj_weight": ("in_proj", "weight"), "in_proj_bias": ("in_proj", "bias")}
_SEPARATE = {f"{part}_proj_weight": (f"{part}_proj", "weight") for part in "qkv"}


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """PyTorch's masks are either added to the scores, or True where a key is hidden."""
    if mask.dtype != torch.bool:
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


class ProjectedAttention(TracedWhole, nn.MultiheadAttention):
    """It calls `in_proj` and `out_proj`; for keys or values of another width, `q_proj`, `k_proj` and `v_proj`."""

    @property
    def moved(self) -> dict[str, tuple[str, str]]:
        """For each of PyTorch's parameters that a child now holds, that child and the name there."""
        return _PACKED if self._qkv_same_embed_dim else _SEPARATE

    def __getattr__(self, name: str) -> Any:
        if name in _PACKED | _SEPARATE and name in self.moved:
            child, part = self.moved[name]
            return getattr(self._modules[child], part)
        return super().__getattr__(name)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, place in self.moved.items():  # the state of a float model fits too
            if prefix + name in state_dict:
                state_dict[prefix + ".".join(place)] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if not self._qkv_same_embed_dim:
            parts = [self.q_proj(query), self.k_proj(key), self.v_proj(value)]
            if self.in_proj_bias is None:
                return parts
            return [part + bias.to(part.dtype) for part, bias in zip(parts, self.in_proj_bias.chunk(3), strict=True)]
        of_query = self.in_proj(query)
        of_key = of_query if key is query else self.in_proj(key)
        of_value = of_key if value is key else self.in_proj(value)
        return [each.chunk(3, -1)[third] for third, each in enumerate((of_query, of_key, of_value))]

    def _mask(self, q: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None) -> Tensor | None:
        """Both masks as one that adds to scores of [batch, heads, queries, keys]."""
        masks = []
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            masks.append(mask if mask.dim() == 2 else mask.unflatten(0, q.shape[:-2]))
        if key_padding_mask is not None:
            masks.append(_additive(key_padding_mask, q)[..., None, None, :])
        return sum(masks[1:], masks[0]) if masks else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise FastbinError("is_causal is a hint about attn_mask, so pass the mask too, as PyTorch requires.")
        is_batch = query.dim() == 3
        tokens = ("batch token" if self.batch_first else "token batch") if is_batch else "token"
        by_head = f"{'batch' if is_batch else ''} head token width"

        def split(x: Tensor, layout: str) -> Tensor:
            return rearrange(x, f"{layout} (head width) -> {by_head}", head=self.num_heads)

        q, k, v = (split(x, tokens) for x in self._project(query, key, value))
        keys = k.shape[-2]
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, bias.to(x.dtype).view(self.num_heads, 1, -1).expand_as(x[..., :1, :])], -2)
                for x, bias in ((k, self.bias_k), (v, self.bias_v))
            )
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = self._mask(q, attn_mask, key_padding_mask)
        if mask is not None and k.shape[-2] > keys:
            mask = F.pad(mask, (0, k.shape[-2] - keys))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(-2, -1)
            weights = F.dropout(F.softmax(scores if mask is None else scores + mask, -1), dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return self.out_proj(rearrange(mixed, f"{by_head} -> {tokens} (head width)")), weights


def _is_plain(module: nn.Module) -> bool:
    """Pruning replaces a parameter by a tensor that a hook makes."""
    if type(module) is not nn.MultiheadAttention or "weight" not in module.out_proj._parameters:
        return False
    return all(name in module._parameters for name in _PACKED | _SEPARATE)


def open_attention(attention: Any) -> None:
    """Move the input projections into linear layers, in place. The parameters and their order stay."""
    attention.__class__ = ProjectedAttention
    if type(attention.out_proj) is NonDynamicallyQuantizableLinear:  # PyTorch's mark of a layer that is never called
        attention.out_proj.__class__ = nn.Linear  # type: ignore[assignment]
    children: dict[str, nn.Module] = {}
    for name, (child, part) in attention.moved.items():
        parameter = attention._parameters.pop(name)
        if part == "weight":
            outputs, inputs = parameter.shape
            children[child] = nn.Linear(inputs, outputs, bias=False, device="meta").train(attention.training)
        setattr(children[child], part, parameter)
    attention._modules = children | attention._modules


def close_attention(attention: Any) -> None:
    """Undo `open_attention`."""
    moved = {name: getattr(attention, name) for name in attention.moved}
    for child in {child for child, _ in attention.moved.values()}:
        del attention._modules[child]
    if type(attention.out_proj) is nn.Linear:
        attention.out_proj.__class__ = NonDynamicallyQuantizableLinear
    attention.__class__, attention._parameters = nn.MultiheadAttention, moved | attention._parameters


def closed_attentions(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules that `open_attention` takes."""
    return {name: module for name, module in model.named_modules() if _is_plain(module)}


@contextmanager
def opened_attentions(model: nn.Module) -> Iterator[None]:
    """Inside, every plain `nn.MultiheadAttention` calls its projections."""
    attentions = closed_attentions(model).values()
    for attention in attentions:
        open_attention(attention)
    try:
        yield
    finally:
        for attention in attentions:
            close_attention(attention)
