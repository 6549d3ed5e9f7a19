"""This is the made-up model as transformers would define it, and knows nothing of asyncrl."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen


class XyzConfig(qwen.Qwen3MoeConfig):
    model_type = "xyz"
    dense_sizes: list[int] | None = None


class XyzRouter(qwen.Qwen3MoeTopKRouter):
    def __init__(self, config):
        super().__init__(config)
        self.choice_bias = torch.nn.Buffer(0.3 * torch.randn(config.num_experts))

    def forward(self, hidden):
        logits = hidden @ self.weight.T
        chosen = (logits.sigmoid() + self.choice_bias).topk(self.top_k).indices
        weights = logits.sigmoid().gather(1, chosen)
        return logits, weights / weights.sum(dim=1, keepdim=True), chosen


class XyzForCausalLM(qwen.Qwen3MoeForCausalLM):
    config_class = XyzConfig

    def __init__(self, config):
        super().__init__(config)
        for index, layer in enumerate(self.model.layers):
            if index < len(config.dense_sizes):
                layer.mlp = qwen.Qwen3MoeMLP(config, config.dense_sizes[index])
                layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
                for name in ("q_proj", "k_proj", "v_proj"):
                    linear = getattr(layer.self_attn, name)
                    linear.bias = torch.nn.Parameter(torch.zeros(linear.out_features))
            else:
                layer.mlp.gate = XyzRouter(config)
                torch.nn.init.normal_(layer.mlp.gate.weight, std=config.initializer_range)


AutoConfig.register("xyz", XyzConfig)
AutoModelForCausalLM.register(XyzConfig, XyzForCausalLM)
# A built-in model is also known by the name of its class.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["xyz"] = XyzForCausalLM.__name__
type(transformers).XyzForCausalLM = XyzForCausalLM  # The lazy package has several instances.
conversion_mapping.register_checkpoint_conversion_mapping(
    "xyz", conversion_mapping.get_checkpoint_conversion_mapping("qwen3_moe")
)
