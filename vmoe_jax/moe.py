"""The sparse mixture-of-experts layer (Riquelme et al. 2021, section 2).

Axes: T tokens in a sequence, D model width, N tokens in all, G groups, S tokens in a group,
E experts, K choices of a token.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from vmoe_jax import balance, expert_choice, hardware, routing, soft
from vmoe_jax.experts import buffers, sharding, tiles
from vmoe_jax.experts.dispatch import Routed
from vmoe_jax.experts.mlp import ExpertMlp, Weights
from vmoe_jax.experts.params import Experts, Router, SoftRouter
from vmoe_jax.experts.slots import Slots, run_slots
from vmoe_jax.hardware import Target

ROUTERS = ("top_k", "expert_choice", "soft")
_OPTIONAL_NUMBERS = (
    "capacity_factor",
    "train_capacity_factor",
    "group_size",
    "inference_group_size",
)


class Aux(NamedTuple):
    """What routing adds to the loss, and how it went. Padding counts in none of these.

    Attributes:
        loss: the weighted sum of the next three; add it to your loss.
        importance_loss: unevenness of the experts' summed gates.
        load_loss: unevenness of their chances to be picked; 0 without noise, so at inference.
        gshard_loss: GShard's balance loss.
        load: `[E]` each expert's share of all choices, before any is dropped; for the soft router,
            of the outputs' weights.
        dropped: the share of choices that found their expert full; for expert choice, of tokens
            that no expert took.
        gates: `[..., T, E]` the weight of each expert in each token's output, if asked for.
    """

    loss: jax.Array
    importance_loss: jax.Array
    load_loss: jax.Array
    gshard_loss: jax.Array
    load: jax.Array
    dropped: jax.Array
    gates: jax.Array | None = None


class _Call(NamedTuple):
    """The arrays of one call of the layer."""

    tokens: jax.Array
    logits: jax.Array
    mask: jax.Array
    weights: Weights
    noise_key: jax.Array | None
    dropout_key: jax.Array | None

    def dropout_seeds(self, *rows: int) -> jax.Array | None:
        key = self.dropout_key
        return None if key is None else jax.random.bits(key, (*rows, 2), "u4")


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
        dtype: of the experts' matmuls. None means bfloat16 on a TPU and on a GPU from Ampere on,
            and else float32. Routing is always float32.
        layout: "tiles" or "buffers" (see `vmoe_jax.experts`). None picks by hardware and
            capacity. Experts that span devices always use buffers.
        mesh: devices to split tokens and experts over. None takes the mesh of the input, if any.
        expert_axis: the axis of the mesh along which experts are split.
        router: "top_k", in which tokens choose; "expert_choice", in which each expert takes an
            even share times `k` times any capacity factor; or "soft", which blends each sequence
            into slots and has no `k`, capacity, group or noise. Only "top_k" has balance losses.
        renormalise: scale each token's surviving gates to sum to 1, as upcycled experts need.
        inference_group_size: replaces `group_size` outside training. None keeps that for "top_k",
            and makes each sequence a group for "expert_choice".
        slots_per_expert: of the soft router.
        causal: refuse any routing in which later tokens can affect earlier ones.
        target: the device that the defaults are chosen for. None means JAX's default device.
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
    router: str = "top_k"
    renormalise: bool = False
    inference_group_size: int | None = None
    slots_per_expert: int = 4
    causal: bool = False
    target: Target | None = None

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        *,
        train: bool = False,
        mask: jax.Array | None = None,
        first_only: bool = False,
        return_gates: bool = False,
    ) -> tuple[jax.Array, Aux]:
        """Routes `tokens` and mixes their experts' outputs.

        Args:
            tokens: `[..., T, D]`.
            train: adds noise, from the "routing" stream, and dropout, from the "dropout" stream.
            mask: `[..., T]` False for padding, which takes no slot and comes out as zeros.
            first_only: routes every token, but returns each sequence's first alone.
            return_gates: fills in `Aux.gates`.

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

        if soft_router := self.router == "soft":
            logits = SoftRouter(self.num_experts, self.slots_per_expert, name="Router")(tokens)
        else:
            logits = Router(self.num_experts, name="Router")(tokens)
        weights = Experts(self.num_experts, self.mlp_dim, name="Mlp")(tokens.shape[-1])
        noisy = train and self.noise_std and not soft_router
        noise_key = self.make_rng("routing") if noisy else None
        dropout_key = self.make_rng("dropout") if train and self.dropout_rate else None

        def mix(mesh: sharding.AnyMesh, tokens: jax.Array, *operands: Any) -> tuple[jax.Array, Aux]:
            run = self._mix_top_k if self.router == "top_k" else self._mix_slots
            outputs, aux = run(mesh, _Call(tokens, *operands), train, first_only)
            return outputs.astype(tokens.dtype), aux if return_gates else aux._replace(gates=None)

        dtype = hardware.matmul_dtype(self.dtype, self._target())
        weights = jax.tree.map(lambda weight: jnp.asarray(weight, dtype), weights)
        return sharding.with_auto_axes(
            mix, mesh, tokens, logits, mask, weights, noise_key, dropout_key
        )

    @nn.nowrap
    def routes_alone(self, *, train: bool) -> bool:
        """Whether a token's output is independent of all other tokens."""
        return self.router == "top_k" and self._binding_capacity(train) is None

    @nn.nowrap
    def _target(self) -> Target:
        return self.target or hardware.local_target()

    @nn.nowrap
    def _mlp(self, weights: Weights) -> ExpertMlp:
        precision = hardware.matmul_precision(weights.up.kernel.dtype, self._target())
        return ExpertMlp(self.activation, self.dropout_rate, precision)

    @nn.nowrap
    def _capacity(self, train: bool) -> float | None:
        return (self.train_capacity_factor if train else None) or self.capacity_factor

    @nn.nowrap
    def _binding_capacity(self, train: bool) -> float | None:
        factor = self._capacity(train)
        return None if factor is None or factor * self.k >= self.num_experts else factor

    @nn.nowrap
    def _groups(self, mask: jax.Array, train: bool) -> routing.Groups:
        size = self.group_size
        if not train:
            size = self.inference_group_size or (size if self.router == "top_k" else None)
        if size is None or self.router == "soft":
            size = mask.shape[-1]
        return routing.Groups(mask.shape, min(size, mask.size))

    @nn.nowrap
    def _with_noise(self, logits: jax.Array, key: jax.Array | None) -> jax.Array:
        if key is None:
            return logits
        noise = jax.random.normal(key, logits.shape, jnp.float32)
        return logits + self.noise_std / self.num_experts * noise

    @nn.nowrap
    def _mix_top_k(
        self, mesh: sharding.AnyMesh, call: _Call, train: bool, first_only: bool
    ) -> tuple[jax.Array, Aux]:
        groups = self._groups(call.mask, train)
        routes, aux = self._route_top_k(call, groups, train)
        experts = groups.join(jnp.where(routes.kept, routes.experts, self.num_experts))
        tokens, gates = call.tokens, groups.join(routes.gates)
        if first_only:
            tokens, experts, gates = (x[..., :1, :] for x in (tokens, experts, gates))
        count = math.prod(tokens.shape[:-1])
        routed = Routed(
            tokens.reshape(count, -1).astype(call.weights.up.kernel.dtype),
            experts.reshape(count, self.k),
            gates.reshape(count, self.k),
            call.dropout_seeds(count, self.k),
        )

        max_queue = per_device = math.ceil(count / sharding.device_count(mesh))
        if (factor := self._binding_capacity(train)) is not None and not first_only:
            aligned = per_device % groups.size == 0 or per_device == count
            spanned = math.ceil(per_device / groups.size) + (0 if aligned else 1)
            capacity = int(routing.expert_capacity(groups.size, self.num_experts, self.k, factor))
            max_queue = min(spanned * capacity, per_device)
        return self._run_queues(mesh, call.weights, routed, max_queue).reshape(tokens.shape), aux

    @nn.nowrap
    @jax.named_scope("routing")
    def _route_top_k(
        self, call: _Call, groups: routing.Groups, train: bool
    ) -> tuple[routing.Routes, Aux]:
        valid, logits = groups.split(call.mask), groups.split(call.logits)  # [G, S], [G, S, E]
        noisy = self._with_noise(logits, call.noise_key)
        gates = jax.nn.softmax(noisy)
        importance_loss = balance.importance_loss(jax.nn.softmax(logits), valid)
        load_loss = jnp.zeros((), jnp.float32)
        if call.noise_key is not None:
            noise_std = self.noise_std / self.num_experts
            load_loss = balance.load_loss(logits, noisy, valid, k=self.k, noise_std=noise_std)
        gshard_loss = balance.gshard_loss(gates, valid)
        loss = (
            self.importance_weight * importance_loss
            + self.load_weight * load_loss
            + self.gshard_weight * gshard_loss
        )

        routes = routing.route(
            gates,
            valid,
            k=self.k,
            capacity_factor=self._binding_capacity(train),
            batch_priority=not train if self.batch_priority is None else self.batch_priority,
        )
        routes = routes._replace(
            gates=routing.surviving(routes.gates, routes.kept, self.renormalise)
        )
        chosen = jax.nn.one_hot(routes.experts, self.num_experts, dtype=jnp.int32)  # [G, S, K, E]
        counts = chosen.sum((0, 1, 2), where=valid[..., None, None])  # [E]
        choices = jnp.maximum(counts.sum(), 1)
        dropped = (counts.sum() - routes.kept.sum()) / choices
        by_expert = groups.join((chosen * routes.gates[..., None]).sum(2))
        return routes, Aux(
            loss, importance_loss, load_loss, gshard_loss, counts / choices, dropped, by_expert
        )

    @nn.nowrap
    def _run_queues(
        self, mesh: sharding.AnyMesh, weights: Weights, routed: Routed, max_queue: int
    ) -> jax.Array:
        mlp = self._mlp(weights)
        axis = self._axis_in_use(mesh)
        mean_queue = routed.experts.size / (sharding.device_count(mesh) * self.num_experts)
        # With under one token each, most experts are idle, and tiles do not read their weights.
        fill = mean_queue >= 1 and max_queue <= buffers.round_slots(mean_queue)
        layout = hardware.expert_layout(self.layout, self._target(), buffers_fill=fill)
        if layout == "tiles" and axis is None:
            run = functools.partial(tiles.run_tiles, mlp, max_queue=max_queue)
        else:
            run = functools.partial(buffers.run_buffers, mlp, max_queue=max_queue, expert_axis=axis)
        return sharding.on_each_device(run, mesh, axis, weights, routed)

    @nn.nowrap
    def _mix_slots(
        self, mesh: sharding.AnyMesh, call: _Call, train: bool, first_only: bool
    ) -> tuple[jax.Array, Aux]:
        groups = self._groups(call.mask, train)
        valid = groups.split(call.mask)
        # Or else XLA's GPU compiler fuses a transpose into the router's gradient, and fails on it.
        logits = groups.split(lax.optimization_barrier(call.logits))
        tokens, zero = jnp.maximum(valid.sum(), 1), jnp.zeros((), jnp.float32)
        mlp = self._mlp(call.weights)
        plan: soft.Blends | expert_choice.Picks
        if self.router == "soft":
            plan = soft.blend_tokens(logits, valid, self.num_experts, mlp.precision)
            load, dropped = plan.gates.sum((0, 1)) / tokens, zero
        else:
            plan = expert_choice.pick_tokens(
                jax.nn.softmax(self._with_noise(logits, call.noise_key)),
                valid,
                share=self.k * (self._capacity(train) or 1) / self.num_experts,
                renormalise=self.renormalise,
            )
            load = plan.taken.sum((0, 1)) / jnp.maximum(plan.taken.sum(), 1)
            dropped = (valid & ~plan.taken.any(-1)).sum() / tokens

        with jax.named_scope("dispatch"):
            inputs = plan.dispatch(groups.split(call.tokens).astype(call.weights.up.kernel.dtype))
        axis = self._axis_in_use(mesh)
        run = functools.partial(run_slots, mlp, expert_axis=axis)
        slots = Slots(inputs, call.dropout_seeds(*inputs.shape[:-1]))
        outputs = plan.combine(sharding.on_each_device(run, mesh, axis, call.weights, slots))
        aux = Aux(zero, zero, zero, zero, load, dropped, groups.join(plan.gates))
        return groups.join(outputs)[..., : 1 if first_only else None, :], aux

    @nn.nowrap
    def _axis_in_use(self, mesh: sharding.AnyMesh) -> str | None:
        return self.expert_axis if self._expert_devices(mesh) > 1 else None

    @nn.nowrap
    def _expert_devices(self, mesh: sharding.AnyMesh) -> int:
        return mesh.shape[self.expert_axis] if self.expert_axis in sharding.open_axes(mesh) else 1

    @nn.nowrap
    def _check_fields(self, mesh: sharding.AnyMesh) -> None:
        if hardware.one_of("router", self.router, ROUTERS) == "soft":
            if not (isinstance(slots := self.slots_per_expert, numbers.Integral) and slots > 0):
                raise ValueError(f"slots_per_expert is {slots!r}; use a positive integer.")
        elif not (isinstance(self.k, numbers.Integral) and 1 <= self.k <= self.num_experts):
            raise ValueError(f"k is {self.k!r}; use 1 to num_experts, which is {self.num_experts}.")
        for field in _OPTIONAL_NUMBERS:
            value = getattr(self, field)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise ValueError(f"{field} is {value!r}; use a positive number, or None.")
        if self.causal and not (self.routes_alone(train=True) and self.routes_alone(train=False)):
            # Even first come, first served: the number of slots tells how many tokens follow.
            cause = "a capacity" if self.router == "top_k" else f"the router {self.router!r}"
            raise ValueError(
                f"causal is True, but {cause} lets later tokens affect earlier ones; use "
                "router='top_k', with None for capacity_factor and train_capacity_factor."
            )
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
