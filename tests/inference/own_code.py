"""A model with code of its own. It has ChatGLM-6B's module names and, like it, stacks its cache across layers."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class StackingConfig(PretrainedConfig):
    model_type = "stacking"
    attribute_map = {"num_hidden_layers": "num_layers"}

    def __init__(self, vocab_size=256, hidden_size=64, num_layers=4, mixes=False, **options):
        self.vocab_size, self.hidden_size, self.num_layers, self.mixes = vocab_size, hidden_size, num_layers, mixes
        super().__init__(**options)
        self.tie_word_embeddings = True


class StackingBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.dense = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden, past):
        query, *pair = self.query_key_value(self.input_layernorm(hidden)).chunk(3, dim=-1)
        present = torch.stack(pair) if past is None else torch.cat([past, torch.stack(pair)], dim=2)
        mixed = nn.functional.scaled_dot_product_attention(query, present[0], present[1], is_causal=past is None)
        return hidden + self.dense(mixed), present


class StackingModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mixes = config.mixes
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(StackingBlock(config.hidden_size) for _ in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size)

    def forward(self, input_ids, past):
        hidden, presents = self.word_embeddings(input_ids), []
        for index, layer in enumerate(self.layers):
            hidden, present = layer(hidden, None if past is None else past[index])
            presents.append(present)
            if self.mixes:  # no hook on a block can mend this
                hidden = hidden * layer.input_layernorm.weight
        return self.final_layernorm(hidden), torch.stack(presents)


class StackingForGeneration(PreTrainedModel, GenerationMixin):
    config_class = StackingConfig
    base_model_prefix = "transformer"
    _tied_weights_keys = {"lm_head.weight": "transformer.word_embeddings.weight"}

    def __init__(self, config):
        super().__init__(config)
        self.transformer = StackingModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.word_embeddings

    @classmethod
    def _supports_default_dynamic_cache(cls):
        return False

    def prepare_inputs_for_generation(self, input_ids, stacked=None, **_):
        return {"input_ids": input_ids if stacked is None else input_ids[:, -1:], "stacked": stacked}

    def _update_model_kwargs_for_generation(self, outputs, model_kwargs, **_):
        return {**model_kwargs, "stacked": outputs.hidden_states}

    def forward(self, input_ids, stacked=None, attention_mask=None, **_):
        hidden, presents = self.transformer(input_ids, stacked)
        return CausalLMOutputWithPast(logits=self.lm_head(hidden), hidden_states=presents)
