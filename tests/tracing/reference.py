"""The true peak of a plain transformers loop on the CPU. It shares no code with shardwise."""

import gc
import itertools

import torch
import transformers

OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop}


def build(config, settings):
    made = transformers.AutoConfig.for_model(**config, use_cache=settings.task == "generate")
    kind = "Seq2SeqLM" if made.is_encoder_decoder else "MaskedLM" if made.model_type == "bert" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(
        made,
        dtype=torch.bfloat16 if settings.precision == "bf16-true" else torch.float32,
        attn_implementation="eager" if settings.attention == "eager" else None,
    )
    if settings.recompute == "full":
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if settings.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=settings.lora, target_modules="all-linear"))
    return model.train(settings.task == "train")


def work(model, settings):
    tokens = torch.randint(3, model.config.vocab_size, (settings.batch, settings.seq))
    casting = torch.autocast("cpu", enabled=settings.precision == "bf16-mixed")
    if settings.task == "train":
        impl = settings.optimizer_impl or "fused"
        options = {"fused": True} if impl == "fused" else {"foreach": impl == "foreach"}
        learnt = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = OPTIMIZERS[settings.optimizer or "adamw"](learnt, **options)
        for _ in ("to make the optimizer's state", "with it"):
            with casting:
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return
    with torch.no_grad(), casting:
        if settings.task == "forward":
            model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
        else:
            lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), settings.new_tokens)
            model.generate(tokens, do_sample=False, prefill_chunk_size=settings.prefill_chunk, **lengths)


def true_peak(config, settings):
    """The weights, plus the highest running sum of the allocator's events."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            model = build(config, settings)
            held = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
            gc.collect()
            with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
                work(model, settings)
    finally:
        torch.set_num_threads(threads)
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return held + max(itertools.accumulate(event.nbytes() for event in events))
