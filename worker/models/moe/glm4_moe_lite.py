"""GLM-4.7-Flash: DeepSeek-V3, with a list that says which layers have experts."""

from transformers import Glm4MoeLiteConfig, PreTrainedConfig

from podserve.worker.models.configs.keys import Only, unsupported_key
from podserve.worker.models.moe.deepseek_v3 import DeepseekV3ForCausalLM


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    config_class = Glm4MoeLiteConfig
    config_keys = {**DeepseekV3ForCausalLM.config_keys, "first_k_dense_replace": Only(1)}  # as the default list has it
    ships_code = False

    def has_experts(self, config: PreTrainedConfig, index: int) -> bool:
        if config.mlp_layer_types[index] not in ("dense", "sparse"):
            raise unsupported_key("mlp_layer_types", config.mlp_layer_types)
        return config.mlp_layer_types[index] == "sparse"
