"""Reads a PEFT adapter's settings, and refuses the kinds that cannot be merged."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from batchmill.worker.errors import ModelError
from batchmill.worker.fields import Fields
from batchmill.worker.models.config import ADAPTER_FILE

# In the folder that joins an adapter to its base, the link to the adapter's own folder.
ADAPTER_LINK = ".batchmill-adapter"

_VARIANTS = {
    "alora_invocation_tokens": "Activated LoRA (aLoRA)",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "Layer replication",
    "megatron_config": "Megatron's LoRA",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "Block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
# peft names the switch of a new variant use_… or …_config. These are applied, or shape only
# the training.
_KNOWN_SWITCHES = (
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "runtime_config",
)
_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterConfig:
    settings: Fields

    @property
    def base(self) -> str:
        """As it was named in training. Empty if the model had no name."""
        return self.settings.text("base_model_name_or_path", "")

    @property
    def base_branch(self) -> str:
        return self.settings.text("revision", "")

    @property
    def is_dora(self) -> bool:
        return self.settings.flag("use_dora")

    def flips_stacks(self, is_transposed: bool) -> bool:
        """Whether B @ A is [inputs, outputs] for stacked experts, as it was before peft 0.19.1."""
        numbers = re.findall(r"\d{1,9}", self.settings.text("peft_version", ""))
        version = tuple(map(int, numbers[:3]))
        return version == (0, 19, 0) or (version < (0, 19) and not is_transposed)

    def rank(self, target: str) -> int:
        settings, key = self._setting_for(target, "rank_pattern", "r")
        return settings.integer(key, 8)

    def scaling(self, target: str) -> float:
        settings, key = self._setting_for(target, "alpha_pattern", "lora_alpha")
        rank = self.rank(target)
        return settings.number(key, 8) / (
            math.sqrt(rank) if self.settings.flag("use_rslora") else rank
        )

    def targets_parameter(self, name: str) -> bool:
        targets = self.settings.items("target_parameters", str)
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def is_trained_copy(self, tensor: str) -> bool:
        """Whether peft trained a copy of the tensor's module, which is then tied to nothing."""
        module = tensor.rpartition(".")[0].removesuffix(".modules_to_save")
        return module.endswith(tuple(self.settings.items("modules_to_save", str)))

    def trained_tokens(self, module: str) -> list[int]:
        key = "trainable_token_indices"
        if not isinstance(self.settings.values.get(key), dict):
            return self.settings.items(key, int)
        by_module = self.settings.section(key)
        return next((by_module.items(n, int) for n in by_module.values if module.endswith(n)), [])

    def _setting_for(self, target: str, patterns: str, default: str) -> tuple[Fields, str]:
        """The first pattern that matches the end of the target's name wins."""
        section = self.settings.section(patterns)
        for pattern in section.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", target):
                    return section, pattern
            except re.error as error:
                raise ModelError(f"{pattern!r} in {section.source} is broken: {error}.") from None
        return self.settings, default


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FILE).is_file()


def read_adapter(folder: Path) -> AdapterConfig:
    settings = Fields.read(folder / ADAPTER_FILE)
    if (kind := settings.text("peft_type")) != "LORA":
        raise unmergeable(f"An adapter of the peft_type {kind}")
    if (task := settings.text("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        raise ModelError(f"The adapter's task_type is {task}. Only CAUSAL_LM generates text.")
    for key, value in settings.values.items():
        is_switch = key.startswith("use_") or key.endswith("_config")
        if value and (key in _VARIANTS or (is_switch and key not in _KNOWN_SWITCHES)):
            raise unmergeable(f"{_VARIANTS.get(key, 'A variant of LoRA')}, set by {key},")
    start = settings.values.get("init_lora_weights")
    if start is not None and str(start).lower() not in _LEAVE_THE_BASE:
        raise ModelError(
            f"An adapter with init_lora_weights = {str(start)[:40]} is not supported, as that "
            "changes the base's weights. Convert it to a plain LoRA with peft, or merge it there."
        )
    adapter = AdapterConfig(settings)
    adapter.scaling("")  # finds a bad r, alpha or pattern before any weights are fetched
    return adapter


def unmergeable(what: str) -> ModelError:
    return ModelError(f"{what} is not supported. docs/adapters.md lists the adapters that are.")
