"""transformers 4.46, whose T5 takes `FusedRMSNorm` for its norm when that imports."""

import tempfile

import harness
import torch
from transformers import (
    AutoTokenizer,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

PRETRAINED = "google-t5/t5-small"


class StartBelowOverflow(TrainerCallback):
    """At amp's first loss scale a step would be skipped, and the two runs would be out of step."""

    def on_train_begin(self, args, *_, **__):
        if args.fp16:
            from apex import amp

            amp.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 0}})


def train(**options):
    config = T5Config(
        48, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0
    )
    model = T5ForConditionalGeneration(config)
    examples = [{"input_ids": tokens, "labels": tokens.flip(0)} for tokens in torch.randint(2, 48, (8, 10))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=12,
            per_device_train_batch_size=8,
            learning_rate=3e-3,
            weight_decay=0.1,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[StartBelowOverflow])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {
        "losses": losses,
        "weights": model.state_dict(),
        "norm": type(model.encoder.final_layer_norm).__name__,
    }


def trainer():
    return train(optim="adamw_apex_fused" if harness.WITH_APEX else "adamw_torch")


def trainer_with_amp(level):
    options = {"fp16": True, "half_precision_backend": "apex", "fp16_opt_level": level}
    return train(**(options if harness.WITH_APEX else {}))


def trainer_o1():
    return trainer_with_amp("O1")


def trainer_o2():
    return trainer_with_amp("O2")


def generate():
    tokenizer, model = (
        AutoTokenizer.from_pretrained(PRETRAINED),
        T5ForConditionalGeneration.from_pretrained(PRETRAINED),
    )
    prompts = [
        "translate English to German: The house is wonderful.",
        "translate English to French: I like to read books in the garden.",
    ]
    tokens = model.generate(**tokenizer(prompts, return_tensors="pt", padding=True), max_new_tokens=20)
    return {"tokens": tokens.tolist(), "text": tokenizer.batch_decode(tokens, skip_special_tokens=True)}


harness.run(trainer, trainer_o1, trainer_o2, generate)
