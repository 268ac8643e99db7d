"""The Vision Transformer with expert layers (Riquelme et al. 2021, sections 2.2 and 3.1).

Axes: B images, T tokens, D model width, L blocks with experts, E experts.
"""

import functools
import numbers
import re
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vmoe_jax import hardware, layers
from vmoe_jax.experts.sharding import AnyMesh
from vmoe_jax.hardware import Target
from vmoe_jax.moe import Aux, MoE

# Keyword arguments for `VMoE`. The first three suit small data and a CPU; the rest are the paper's.
SIZES = {
    "Nano": {"depth": 4, "width": 64, "mlp_dim": 128, "num_heads": 4},
    "Micro": {"depth": 6, "width": 96, "mlp_dim": 192, "num_heads": 4},
    "Ti": {"depth": 8, "width": 192, "mlp_dim": 768, "num_heads": 3},
    "S": {"depth": 8, "width": 512, "mlp_dim": 2048, "num_heads": 8},
    "B": {"depth": 12, "width": 768, "mlp_dim": 3072, "num_heads": 12},
    "L": {"depth": 24, "width": 1024, "mlp_dim": 4096, "num_heads": 16},
    "H": {"depth": 32, "width": 1280, "mlp_dim": 5120, "num_heads": 16},
    "15B": {"depth": 48, "width": 1408, "mlp_dim": 6400, "num_heads": 16},
}


class Output(NamedTuple):
    """What `VMoE` returns.

    Attributes:
        logits: `[B, num_classes]`.
        features: `[B, D]` the input of the head.
        aux: its `loss` is summed over blocks; its other fields have a leading axis L.
    """

    logits: jax.Array
    features: jax.Array
    aux: Aux


def expert_blocks(placement: str | tuple[int, ...], depth: int) -> tuple[int, ...]:
    """The blocks, counted from zero, that `placement` gives experts.

    >>> expert_blocks("every-2", 8), expert_blocks("last-2", 8), expert_blocks("dense", 8)
    ((1, 3, 5, 7), (5, 7), ())
    """
    if placement == "dense":
        return ()
    if not isinstance(placement, str):
        if all(0 <= block < depth for block in placement):
            return tuple(sorted(set(placement)))
    elif match := re.fullmatch(r"(every|last)-([1-9]\d*)", placement):
        rule, n = match[1], int(match[2])
        if rule == "every" and n <= depth:
            return tuple(range(n - 1, depth, n))
        if rule == "last" and n <= depth // 2:
            return tuple(range(1, depth, 2))[-n:]
    raise ValueError(
        f"placement is {placement!r}; with {depth} blocks use 'dense', 'every-N' with N up to "
        f"{depth}, 'last-N' with N up to {depth // 2}, or a tuple of block numbers from 0."
    )


class VMoE(nn.Module):
    """An image classifier: a Vision Transformer with `MoE` in place of some MLPs.

    `VMoE(num_classes=1000, patch_size=16, **SIZES["B"])` is the paper's B/16 every-2, with 8
    experts. Fields not listed here are those of `MoE`.

    Attributes:
        num_classes: outputs of the head; 0 for a model that gives features only.
        patch_size: side of a patch, in pixels.
        depth: number of blocks.
        width: D.
        mlp_dim: hidden width of every MLP and expert.
        num_heads: attention heads.
        placement: the blocks with experts: "every-N"; "last-N", the final N of "every-2"; a tuple
            of block numbers; or "dense" for the twin without experts.
        pooling: "token" (a class token), "mean" or "attention".
        pre_logits: width of a tanh layer before the head, or None for no such layer.
        group_images: images whose tokens compete for expert slots.
        dropout_rate: dropout after the embedding, after attention and in dense MLPs.
        expert_dropout_rate: dropout in experts; None means `dropout_rate`.
        remat: keep only each block's input for the backward pass, and compute the rest again.
        attention: "cpu", "cudnn" or "xla". None picks by hardware.
        inference_group_images: replaces `group_images` outside training. None keeps that for the
            "top_k" router, and is 1 for "expert_choice".
        epsilon: of the layer norms.
        head_bias: the initial value of every logit.
    """

    num_classes: int
    patch_size: int
    depth: int
    width: int
    mlp_dim: int
    num_heads: int
    placement: str | tuple[int, ...] = "every-2"
    pooling: str = "token"
    pre_logits: int | None = None
    num_experts: int = 8
    k: int = 2
    capacity_factor: float | None = None
    train_capacity_factor: float | None = None
    batch_priority: bool | None = None
    group_images: int = 8
    noise_std: float = 1.0
    importance_weight: float = 0.005
    load_weight: float = 0.005
    gshard_weight: float = 0.0
    dropout_rate: float = 0.0
    expert_dropout_rate: float | None = None
    activation: Callable[[jax.Array], jax.Array] = nn.gelu
    remat: bool = False
    dtype: DTypeLike | None = None
    attention: str | None = None
    layout: str | None = None
    mesh: AnyMesh | None = None
    expert_axis: str = "expert"
    router: str = "top_k"
    renormalise: bool = False
    inference_group_images: int | None = None
    slots_per_expert: int = 4
    epsilon: float = 1e-6
    head_bias: float = 0.0
    target: Target | None = None

    @nn.compact
    def __call__(
        self,
        images: jax.Array,
        *,
        train: bool = False,
        mask: jax.Array | None = None,
        return_gates: bool = False,
    ) -> Output:
        """Classifies `images [B, height, width, channels]`, with pixels in [-1, 1].

        `train=True` needs the "routing" stream, and "dropout" if a rate is set.
        `mask [B]` is False for rows of padding. `return_gates` fills in `aux.gates [L, B, T, E]`.
        """
        chex.assert_rank(images, 4)
        self._check(images)
        target = self.target or hardware.local_target()
        dtype = hardware.matmul_dtype(self.dtype, target)
        patch = (self.patch_size, self.patch_size, images.shape[-1])
        embed = layers.Dense(
            patch, (self.width,), dtype, target, nn.initializers.lecun_normal(), name="embedding"
        )
        tokens = embed(layers.to_patches(images, self.patch_size)).astype(jnp.float32)
        if self.pooling == "token":
            cls = self.param("cls", nn.initializers.zeros, (1, 1, self.width))
            tokens = jnp.concatenate([layers.one_per_image(cls, tokens), tokens], axis=1)
        if mask is not None:
            chex.assert_shape(mask, images.shape[:1])
            mask = jnp.broadcast_to(mask[:, None], tokens.shape[:2])

        encoder = self._encoder(dtype, target, tokens.shape[1], train, return_gates)
        tokens, aux = encoder(tokens, mask)

        if self.pooling == "attention":
            fields = (self.num_heads, self.mlp_dim, dtype, target, self.activation, self.attention)
            features = layers.AttentionPool(*fields, self.epsilon, name="MapHead")(tokens)
        else:
            features = tokens.mean(1)  # With a class token, the encoder returns no other.
        dense = functools.partial(nn.Dense, precision=hardware.matmul_precision("float32", target))
        if self.pre_logits:
            features = jnp.tanh(dense(self.pre_logits, name="pre_logits")(features))
        if not self.num_classes:
            return Output(features[:, :0], features, aux)
        head = dense(
            self.num_classes,
            kernel_init=nn.initializers.zeros,
            bias_init=nn.initializers.constant(self.head_bias),
            name="head",
        )
        return Output(head(features), features, aux)

    @nn.nowrap
    def _encoder(
        self, dtype: DTypeLike, target: Target, length: int, train: bool, return_gates: bool
    ) -> "_Encoder":
        expert_dropout = self.expert_dropout_rate
        moe = functools.partial(
            MoE,
            num_experts=self.num_experts,
            mlp_dim=self.mlp_dim,
            k=self.k,
            capacity_factor=self.capacity_factor,
            train_capacity_factor=self.train_capacity_factor,
            batch_priority=self.batch_priority,
            group_size=self.group_images * length,
            noise_std=self.noise_std,
            importance_weight=self.importance_weight,
            load_weight=self.load_weight,
            gshard_weight=self.gshard_weight,
            dropout_rate=self.dropout_rate if expert_dropout is None else expert_dropout,
            activation=self.activation,
            dtype=dtype,
            target=target,
            layout=self.layout,
            mesh=self.mesh,
            expert_axis=self.expert_axis,
            router=self.router,
            renormalise=self.renormalise,
            inference_group_size=self.inference_group_images
            and self.inference_group_images * length,
            slots_per_expert=self.slots_per_expert,
        )
        block = functools.partial(
            nn.remat(_Block) if self.remat else _Block,
            attention=functools.partial(
                layers.Attention, self.num_heads, dtype, target, self.attention
            ),
            mlp=functools.partial(
                layers.Mlp, self.mlp_dim, dtype, target, self.activation, self.dropout_rate
            ),
            dropout_rate=self.dropout_rate,
            epsilon=self.epsilon,
            train=train,
            return_gates=return_gates,
        )
        with_experts = expert_blocks(self.placement, self.depth)
        blocks = tuple(
            functools.partial(
                block,
                moe=moe if i in with_experts else None,
                first_only=self.pooling == "token" and i == self.depth - 1,
            )
            for i in range(self.depth)
        )
        return _Encoder(blocks, self.dropout_rate, self.epsilon, train, name="Encoder")

    @nn.nowrap
    def _check(self, images: jax.Array) -> None:
        hardware.one_of("pooling", self.pooling, ("token", "mean", "attention"))
        for field in ("patch_size", "depth", "width", "mlp_dim", "num_heads", "group_images"):
            if not (isinstance(value := getattr(self, field), numbers.Integral) and int(value) > 0):
                raise ValueError(f"{field} is {value!r}; use a positive integer.")
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {self.dropout_rate}; use at least 0 and under 1.")
        if self.width % self.num_heads:
            raise ValueError(f"width is {self.width}; use a multiple of {self.num_heads} heads.")
        if min(images.shape[1:3]) < self.patch_size:
            raise ValueError(
                f"Images of shape {images.shape} are smaller than patch_size, {self.patch_size}; "
                "pass them as [batch, height, width, channels]."
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(f"Images are {images.dtype}; scale them to floats in [-1, 1].")


class _Block(nn.Module):
    """Attention, then an MLP or experts. With `first_only`, returns the class token alone."""

    attention: Callable[..., layers.Attention]
    mlp: Callable[..., layers.Mlp]
    moe: Callable[..., MoE] | None
    dropout_rate: float
    epsilon: float
    train: bool
    return_gates: bool
    first_only: bool

    @nn.compact
    def __call__(self, tokens: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, Aux | None]:
        attention = self.attention(name="SelfAttention")
        dropout = nn.Dropout(self.dropout_rate, deterministic=not self.train)
        normed = layers.LayerNorm(self.epsilon, name="LayerNorm_0")(tokens)
        norm = layers.LayerNorm(self.epsilon, name="LayerNorm_1")
        wanted = 1 if self.first_only else tokens.shape[1]

        def attend(count: int) -> jax.Array:
            return tokens[:, :count] + dropout(attention(normed[:, :count], normed))

        if self.moe is None:
            attended = attend(wanted)
            return attended + self.mlp(name="Mlp")(norm(attended), train=self.train), None

        # Every token takes expert slots and enters the balance losses, so all are routed.
        moe = self.moe(name="Moe")
        attended = attend(tokens.shape[1])
        options = {"first_only": self.first_only, "return_gates": self.return_gates}
        mixed, aux = moe(norm(attended), train=self.train, mask=mask, **options)
        if self.first_only and not self.train and moe.routes_alone(train=False):
            # The class token's route is then its own affair. With its output computed apart, the
            # lines above feed `aux` alone, and `jit` removes them when that goes unused.
            attended = attend(1)
            mixed, _ = moe(norm(attended), mask=None if mask is None else mask[:, :1])
        return attended[:, :wanted] + mixed, aux


class _Encoder(nn.Module):
    blocks: tuple[Callable[..., _Block], ...]
    dropout_rate: float
    epsilon: float
    train: bool

    @nn.compact
    def __call__(self, tokens: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, Aux]:
        tokens = layers.PositionEmbedding(name="posembed_input")(tokens)
        tokens = nn.Dropout(self.dropout_rate, deterministic=not self.train)(tokens)
        auxes = []
        for i, block in enumerate(self.blocks):
            tokens, aux = block(name=f"encoderblock_{i}")(tokens, mask)
            if aux is not None:
                auxes.append(aux)
        none = Aux(*[jnp.zeros(0)] * 6)
        stacked = jax.tree.map(lambda *values: jnp.stack(values), *auxes) if auxes else none
        tokens = layers.LayerNorm(self.epsilon, name="encoder_norm")(tokens)
        return tokens, stacked._replace(loss=stacked.loss.sum())
