"""The sparse mixture-of-experts layer (Riquelme et al. 2021, section 2).

Axes: T tokens in a sequence, D model width, N tokens in all, G groups, S tokens in a group,
E experts, K choices of a token.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vmoe_jax import balance, hardware, routing
from vmoe_jax.experts import buffers, sharding, tiles
from vmoe_jax.experts.dispatch import Routed
from vmoe_jax.experts.mlp import ExpertMlp, Linear, Weights
from vmoe_jax.layers import BIAS_INIT, KERNEL_INIT


class Aux(NamedTuple):
    """What routing adds to the loss, and how it went. Padding counts in none of these.

    Attributes:
        loss: the weighted sum of the next three; add it to your loss.
        importance_loss: unevenness of the experts' summed gates.
        load_loss: unevenness of their chances to be picked; 0 without noise, so at inference.
        gshard_loss: GShard's balance loss.
        load: `[E]` each expert's share of all choices, before any is dropped.
        dropped: the share of choices that found their expert full.
    """

    loss: jax.Array
    importance_loss: jax.Array
    load_loss: jax.Array
    gshard_loss: jax.Array
    load: jax.Array
    dropped: jax.Array


class MoE(nn.Module):
    """Replaces an MLP by `num_experts` MLPs, of which each token uses `k`.

    No parameter depends on `k`, the capacity or the priority, so `moe.clone(k=1)` runs the same
    variables at another cost.

    Attributes:
        num_experts: E.
        mlp_dim: hidden width of each expert.
        k: experts per token.
        capacity_factor: slots per expert and group, relative to an even share. A choice that finds
            its expert full adds nothing to the output. None drops no token.
        train_capacity_factor: replaces `capacity_factor` in training; the paper uses 1.05.
        batch_priority: give slots to the tokens with the largest gates first, not the earliest.
            None means on at inference and off in training.
        group_size: consecutive tokens that compete for slots and share balance losses. None makes
            each sequence a group.
        noise_std: noise on the router's logits in training, in units of 1 / E.
        importance_weight: weight of `Aux.importance_loss` in `Aux.loss`.
        load_weight: weight of `Aux.load_loss`.
        gshard_weight: weight of `Aux.gshard_loss`.
        dropout_rate: dropout on each expert's hidden layer and output, in training.
        activation: the experts' nonlinearity.
        dtype: of the experts' matmuls. None means float32 on a CPU, else bfloat16. Routing is
            always float32.
        layout: "tiles" or "buffers" (see `vmoe_jax.experts`). None picks by hardware and
            capacity. Experts that span devices always use buffers.
        mesh: devices to split tokens and experts over. None takes the mesh of the input, if any.
        expert_axis: the axis of the mesh along which experts are split.
    """

    num_experts: int
    mlp_dim: int
    k: int = 2
    capacity_factor: float | None = None
    train_capacity_factor: float | None = None
    batch_priority: bool | None = None
    group_size: int | None = None
    noise_std: float = 1.0
    importance_weight: float = 0.005
    load_weight: float = 0.005
    gshard_weight: float = 0.0
    dropout_rate: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.gelu
    dtype: DTypeLike | None = None
    layout: str | None = None
    mesh: sharding.AnyMesh | None = None
    expert_axis: str = "expert"

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        *,
        train: bool = False,
        mask: jax.Array | None = None,
        first_only: bool = False,
    ) -> tuple[jax.Array, Aux]:
        """Routes `tokens` and mixes their experts' outputs.

        Args:
            tokens: `[..., T, D]`.
            train: adds noise, from the "routing" stream, and dropout, from the "dropout" stream.
            mask: `[..., T]` False for padding, which takes no slot and comes out as zeros.
            first_only: routes every token, but runs experts for each sequence's first alone.

        Returns:
            The outputs, `[..., T, D]` or `[..., 1, D]`, in the dtype of `tokens`; and `Aux`.
        """
        mesh = self.mesh or jax.typeof(tokens).sharding.mesh
        self._check_fields(mesh)
        chex.assert_shape(tokens, (..., None, None))
        chex.assert_type(tokens, float)
        if not tokens.size:
            raise ValueError(f"tokens has shape {tokens.shape}; pass at least one token.")
        if mask is None:
            mask = jnp.ones(tokens.shape[:-1], bool)
        else:
            chex.assert_shape(mask, tokens.shape[:-1])
            mask = mask.astype(bool)
            tokens = jnp.where(mask[..., None], tokens, 0)  # Padding may hold NaN.

        logits = _Router(self.num_experts, name="Router")(tokens)
        weights = _Experts(self.num_experts, self.mlp_dim, name="Mlp")(tokens.shape[-1])
        noise_key = self.make_rng("routing") if train and self.noise_std else None
        dropout_key = self.make_rng("dropout") if train and self.dropout_rate else None
        mix = functools.partial(self._mix, train=train, first_only=first_only)
        return sharding.with_auto_axes(
            mix, mesh, tokens, logits, mask, weights, noise_key, dropout_key
        )

    @nn.nowrap
    def effective_capacity(self, *, train: bool) -> float | None:
        """The capacity factor in force, or None if no token can be dropped."""
        factor = (self.train_capacity_factor if train else None) or self.capacity_factor
        return None if factor is None or factor * self.k >= self.num_experts else factor

    @nn.nowrap
    def _mix(
        self,
        mesh: sharding.AnyMesh,
        tokens: jax.Array,
        logits: jax.Array,
        mask: jax.Array,
        weights: Weights,
        noise_key: jax.Array | None,
        dropout_key: jax.Array | None,
        *,
        train: bool,
        first_only: bool,
    ) -> tuple[jax.Array, Aux]:
        factor = self.effective_capacity(train=train)
        priority = not train if self.batch_priority is None else self.batch_priority
        group_size = min(self.group_size or mask.shape[-1], mask.size)
        routes, aux = self._route(logits, mask, noise_key, group_size, factor, priority)

        def per_token(grouped: jax.Array) -> jax.Array:
            return grouped.reshape(-1, self.k)[: mask.size].reshape(*mask.shape, self.k)

        experts = per_token(jnp.where(routes.kept, routes.experts, self.num_experts))
        gates = per_token(routes.gates)
        if first_only:
            tokens, experts, gates = (x[..., :1, :] for x in (tokens, experts, gates))
        dtype = hardware.matmul_dtype(self.dtype)
        count = math.prod(tokens.shape[:-1])
        routed = Routed(
            tokens.reshape(count, -1).astype(dtype),
            experts.reshape(count, self.k),
            gates.reshape(count, self.k),
            None if dropout_key is None else jax.random.bits(dropout_key, (count, self.k, 2), "u4"),
        )

        max_queue = per_device = math.ceil(count / sharding.device_count(mesh))
        if factor is not None and not first_only:
            aligned = per_device % group_size == 0 or per_device == count
            groups = math.ceil(per_device / group_size) + (0 if aligned else 1)
            capacity = int(routing.expert_capacity(group_size, self.num_experts, self.k, factor))
            max_queue = min(groups * capacity, per_device)
        weights = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), weights)
        outputs = self._run_experts(mesh, weights, routed, max_queue)
        return outputs.reshape(tokens.shape).astype(tokens.dtype), aux

    @nn.nowrap
    @jax.named_scope("routing")
    def _route(
        self,
        logits: jax.Array,
        mask: jax.Array,
        noise_key: jax.Array | None,
        group_size: int,
        capacity_factor: float | None,
        batch_priority: bool,
    ) -> tuple[routing.Routes, Aux]:
        extra = -mask.size % group_size
        valid = jnp.pad(mask.ravel(), (0, extra)).reshape(-1, group_size)  # [G, S]
        logits = jnp.pad(logits.reshape(mask.size, -1), ((0, extra), (0, 0)))
        logits = logits.reshape(*valid.shape, self.num_experts)  # [G, S, E]

        gates = jax.nn.softmax(logits)
        importance_loss = balance.importance_loss(gates, valid)
        load_loss = jnp.zeros((), jnp.float32)
        if noise_key is not None:
            noise_std = self.noise_std / self.num_experts
            noisy = logits + noise_std * jax.random.normal(noise_key, logits.shape, jnp.float32)
            load_loss = balance.load_loss(logits, noisy, valid, k=self.k, noise_std=noise_std)
            gates = jax.nn.softmax(noisy)
        gshard_loss = balance.gshard_loss(gates, valid)
        loss = (
            self.importance_weight * importance_loss
            + self.load_weight * load_loss
            + self.gshard_weight * gshard_loss
        )

        routes = routing.route(
            gates, valid, k=self.k, capacity_factor=capacity_factor, batch_priority=batch_priority
        )
        chosen = jax.nn.one_hot(routes.experts, self.num_experts, dtype=jnp.int32)
        counts = chosen.sum((0, 1, 2), where=valid[..., None, None])  # [E]
        choices = jnp.maximum(counts.sum(), 1)
        dropped = (counts.sum() - routes.kept.sum()) / choices
        return routes, Aux(loss, importance_loss, load_loss, gshard_loss, counts / choices, dropped)

    @nn.nowrap
    def _run_experts(
        self, mesh: sharding.AnyMesh, weights: Weights, routed: Routed, max_queue: int
    ) -> jax.Array:
        mlp = ExpertMlp(self.activation, self.dropout_rate)
        axis = self.expert_axis if self._expert_devices(mesh) > 1 else None
        mean_queue = routed.experts.size / (sharding.device_count(mesh) * self.num_experts)
        # With under one token each, most experts are idle, and tiles do not read their weights.
        fill = mean_queue >= 1 and max_queue <= buffers.round_slots(mean_queue)
        if hardware.expert_layout(self.layout, buffers_fill=fill) == "tiles" and axis is None:
            run = functools.partial(tiles.run_tiles, mlp, max_queue=max_queue)
        else:
            run = functools.partial(buffers.run_buffers, mlp, max_queue=max_queue, expert_axis=axis)
        return sharding.on_each_device(run, mesh, axis, weights, routed)

    @nn.nowrap
    def _expert_devices(self, mesh: sharding.AnyMesh) -> int:
        return mesh.shape[self.expert_axis] if self.expert_axis in sharding.open_axes(mesh) else 1

    @nn.nowrap
    def _check_fields(self, mesh: sharding.AnyMesh) -> None:
        if not (isinstance(self.k, numbers.Integral) and 1 <= self.k <= self.num_experts):
            raise ValueError(f"k is {self.k!r}; use 1 to num_experts, which is {self.num_experts}.")
        for field in ("capacity_factor", "train_capacity_factor", "group_size"):
            value = getattr(self, field)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise ValueError(f"{field} is {value!r}; use a positive number, or None.")
        if self.batch_priority not in (True, False, None):
            raise ValueError(f"batch_priority is {self.batch_priority!r}; use True, False or None.")
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(f"dropout_rate is {self.dropout_rate}; use at least 0 and under 1.")
        if self.mesh is not None and self.expert_axis not in mesh.axis_names:
            raise ValueError(
                f"expert_axis is {self.expert_axis!r}; use one of the mesh's axes, "
                f"{mesh.axis_names}."
            )
        if self.num_experts % (devices := self._expert_devices(mesh)):
            raise ValueError(
                f"{self.num_experts} experts cannot be split over the {devices} devices of mesh "
                f"axis {self.expert_axis!r}; make num_experts a multiple of {devices}."
            )


# The modules below give parameters the names that they have in official checkpoints.


class _Router(nn.Module):
    num_experts: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        # At their default precision, accelerators round float32 operands.
        return nn.Dense(
            self.num_experts, use_bias=False, dtype=jnp.float32, precision="highest", name="dense"
        )(tokens)


class _Experts(nn.Module):
    num_experts: int
    mlp_dim: int

    @nn.compact
    def __call__(self, width: int) -> Weights:
        return Weights(
            up=_StackedLinear(self.num_experts, name="Dense_0")(width, self.mlp_dim),
            down=_StackedLinear(self.num_experts, name="Dense_1")(self.mlp_dim, width),
        )


class _StackedLinear(nn.Module):
    num_experts: int

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> Linear:
        def same_for_all(name: str, init: nn.initializers.Initializer, *shape: int) -> jax.Array:
            # As in the paper, experts start equal; the tokens that they are sent set them apart.
            stacked = (self.num_experts, *shape)
            return self.param(name, lambda key: jnp.broadcast_to(init(key, shape, "f4"), stacked))

        return Linear(
            same_for_all("kernel", KERNEL_INIT, inputs, outputs),
            same_for_all("bias", BIAS_INIT, outputs),
        )
