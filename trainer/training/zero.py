"""The engine for ZeRO stages 1 to 3."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.internals.accelerate import ZeroPlugin, fresh_accelerate
from conceptry.trainer.internals.deepspeed import import_deepspeed, link_optimizer_state, without_norm_checks
from conceptry.trainer.network.network import Network
from conceptry.trainer.training.engine import Engine, snapshot
from conceptry.trainer.training.optimizer import build_optimizer
from conceptry.utils.process import environment, patched


def deepspeed_config(config: TrainConfig) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(config.strategy.removeprefix("zero"))}
    # The default buckets of 500 million elements would take gigabytes beside a ResNet.
    zero |= {"reduce_bucket_size": 25_000_000, "allgather_bucket_size": 25_000_000}
    if config.strategy == "zero3":
        zero["stage3_param_persistence_threshold"] = config.zero.persistence_threshold
    if config.zero.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if config.zero.offload_parameters:
        zero["offload_param"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's own runs on the host too, with nothing to compile
        "train_micro_batch_size_per_gpu": 1,  # demanded, and used only for that timer
        "gradient_accumulation_steps": config.accumulation,
        "gradient_clipping": config.clip_norm or 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU twice in each step
    }


class ZeroEngine(Engine):
    """Has DeepSpeed take the steps, and gathers its shares of the state into whole tensors."""

    def _prepare(self) -> nn.Module:
        ranks, config = self.ranks, self.config
        gc.collect()  # an earlier run that ended in an exception was still in use when it closed
        self.deepspeed = deepspeed = import_deepspeed(ranks.device)
        # ZeRO-3 looks its device up here in its first steps, and only some launchers set it.
        self.undo.enter_context(environment({"LOCAL_RANK": str(ranks.device.index or 0)}))
        self.undo.enter_context(without_norm_checks())
        # ZeRO-3 puts a slower function in its place, and would leave that to the rest of the process.
        self.undo.enter_context(patched(nn.functional, linear=nn.functional.linear))
        self.scoring_copy: Network | None = None
        if config.strategy == "zero3":
            # Ranks score different numbers of batches, so scoring cannot gather weights as it goes.
            self.scoring_copy = Network(self.network.config).eval()
            # Models read their submodules' weights directly, as the Langevin chain does. DeepSpeed's leaf
            # modules would gather them too, but reduce the gradients too early when the input needs none.
            for parameter in self.network.model.parameters():
                deepspeed.zero.register_external_parameter(self.loss, parameter)
        self.optimizer = build_optimizer(self.network, config)
        with fresh_accelerate(ranks.device, ranks.launch):
            if ranks.device.type == "cpu":
                PartialState(cpu=True)  # any other way, accelerate drops either the plugin or the ranks
            accelerator = Accelerator(
                deepspeed_plugin=ZeroPlugin(hf_ds_config=deepspeed_config(config), zero3_init_flag=False),
                gradient_accumulation_steps=config.accumulation,
            )
            module, _ = accelerator.prepare(self.loss, self.optimizer)
        if not isinstance(module, deepspeed.DeepSpeedEngine) or (
            (accelerator.num_processes, module.dp_world_size) != (ranks.world, ranks.world)
            or f"zero{int(module.zero_optimization_stage())}" != config.strategy
        ):
            raise RuntimeError(f"accelerate did not set up {config.strategy} on {ranks.world} ranks")
        self.undo.callback(module.destroy)
        return module

    def close(self) -> None:
        """DeepSpeed's hooks and tables hold the network and its state until the engine is destroyed, and
        reference cycles do after that. A search's next trial needs the memory."""
        super().close()
        vars(self).clear()
        gc.collect()

    def _accumulate(self, batch: Batch, step: int, index: int, head_only: bool) -> Tensor:
        engine: Any = self.module
        terms, weights = engine(batch, step, index, head_only)
        engine.backward(terms.dot(weights))
        engine.step()  # counts micro-batches, and clips and updates after the last
        return terms.detach()

    def _update(self) -> None:
        pass

    def _state_keys(self) -> list[str]:
        keys = ["exp_avg", "exp_avg_sq"] if self.config.optimizer == "adamw" else ["momentum_buffer"]
        return keys if self.config.optimizer == "adamw" or self.config.momentum else []

    def _load_optimizer(self, state: Mapping[str, Tensor], step: int) -> None:
        link_optimizer_state(self.module)
        for name, parameter in self.trained.items():
            for key in self._state_keys():
                value = state[f"{name}/{key}"].flatten()
                # ZeRO-3 pads each tensor to a multiple of the ranks, but its setter does not.
                if self.config.strategy == "zero3":
                    self.deepspeed.utils.safe_set_local_optimizer_state(
                        parameter, self._rank_part(value), key
                    )
                else:
                    self.deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)
        for partition in self.optimizer.state.values():
            if "step" in partition:
                partition["step"].fill_(step)

    def _rank_part(self, flat: Tensor) -> Tensor:
        world = self.ranks.world
        return nn.functional.pad(flat, (0, -len(flat) % world)).view(world, -1)[self.ranks.rank]

    def optimizer_state(self) -> dict[str, Tensor]:
        link_optimizer_state(self.module)
        state = {}
        for name, parameter in self.trained.items():
            for key in self._state_keys():
                whole = self.deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
                if self.ranks.is_main:
                    state[f"{name}/{key}"] = snapshot(whole)
        return state

    def network_state(self) -> dict[str, Tensor]:
        if self.scoring_copy is None:
            return super().network_state()
        state = self._gathered_state()
        return state if self.ranks.is_main else {}

    def _gathered_state(self) -> dict[str, Tensor]:
        state = {}
        for name, value in self.network.state_dict(keep_vars=True).items():
            with self.deepspeed.zero.GatheredParameters([value]):
                state[name] = snapshot(value)
        return state

    @contextmanager
    def whole_network(self) -> Iterator[Network]:
        with super().whole_network() as network:
            if self.scoring_copy is None:
                yield network
                return
            self.scoring_copy.load_state_dict(self._gathered_state())
            yield self.scoring_copy.to(self.ranks.device)
            self.scoring_copy.cpu()
