"""Reads jobs from stdin with Megatron-LM's own parser, and prints what it makes of them.

Only its questions about the GPU and Transformer Engine are answered for it.
"""

import json
import os
import sys
import typing
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
from torch.testing._internal.distributed.fake_pg import FakeStore

typing.override = typing_extensions.override  # all that it needs of Python 3.12

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec  # noqa: E402
from megatron.core.models.gpt.gpt_model import GPTModel  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.core.transformer.utils import is_layer_window_attention  # noqa: E402
from megatron.training.argument_utils import gpt_config_from_args  # noqa: E402
from megatron.training.arguments import parse_args, validate_args  # noqa: E402


def read(job):
    with (
        mock.patch.dict(os.environ, job["env"]),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *job["arguments"]]),
    ):
        args = validate_args(parse_args())
    args.moe_permute_fusion = args.apply_rope_fusion = False  # the config would import their kernels
    model = gpt_config_from_args(args)
    model.finalize()
    config, virtual = model.transformer, args.virtual_pipeline_model_parallel_size
    dist.init_process_group("fake", rank=0, world_size=args.world_size, store=FakeStore())
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        virtual,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
        create_gloo_process_groups=False,
    )
    found = {name: value for name, value in vars(args).items() if isinstance(value, int | float | str | None)}
    layout = config.pipeline_model_parallel_layout
    blocks_of = layout.get_num_layers_to_build if layout else partial(get_num_layers_to_build, config)
    found["stages"] = [
        blocks_of(vp_stage=turn if virtual else None, pp_rank=rank)
        for turn in range(virtual or 1)
        for rank in range(args.pipeline_model_parallel_size)
    ]
    found["windows"] = [
        config.window_size[0] + 1
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, index + 1)
        else None
        for index in range(config.num_layers)
    ]
    found["expert_data_parallel_size"] = parallel_state.get_expert_data_parallel_world_size()
    if job.get("build"):
        found["parameters"] = parameters(model)
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return found


def parameters(model):
    """Build the model from its plain torch layers, with hollow weights."""
    config = model.transformer
    config.use_cpu_initialization, config.perform_initialization = True, False
    config.moe_grouped_gemm = config.gradient_accumulation_fusion = config.persist_layer_norm = False
    plain = DotProductAttention.__init__

    def any_head_size(self, *args, k_channels=None, v_channels=None, **keywords):  # as Transformer Engine's takes
        plain(self, *args, **keywords)

    with (
        torch.device("meta"),
        mock.patch("torch.cuda.current_device", return_value="meta"),
        mock.patch.object(DotProductAttention, "__init__", any_head_size),
    ):
        built = GPTModel(
            config,
            get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization),
            model.vocab_size,
            model.seq_length,
            share_embeddings_and_output_weights=model.share_embeddings_and_output_weights,
            position_embedding_type=model.position_embedding_type,
        )
    return sum(parameter.numel() for parameter in built.parameters())


if __name__ == "__main__":
    with (
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(major=9)),
        mock.patch("megatron.core.transformer.transformer_config.is_te_min_version", return_value=True),
    ):
        print(json.dumps([read(job) for job in json.load(sys.stdin)]))
