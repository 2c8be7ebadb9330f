"""Fine-tunes a pretrained language model on a text file, with the Transformers `Trainer`.

    pip install torch transformers accelerate
    hvdrun -np 2 python finetune.py
    hvdrun -np 8 -H host1:4,host2:4 --restarts 3 python finetune.py --text book.txt --steps 5000

The script imports nothing of hvdrun's. It goes on from the newest checkpoint in --output, which
all hosts must share. The model is downloaded from the Hugging Face Hub, unless --model is a folder.
The default text is 40 made-up shipping forecasts.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("forecasts.txt"))
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--steps-per-checkpoint", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
    parser.add_argument("--tokens", type=int, default=32, help="in each sample")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


def cut_into_samples(tokens: list[int], length: int) -> list[dict[str, list[int]]]:
    rows = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    return [{"input_ids": row, "labels": row} for row in rows]


def newest_checkpoint(folder: Path) -> str | None:
    """The Trainer writes trainer_state.json last, so a checkpoint without it was cut short."""
    whole = [file.parent for file in folder.glob("checkpoint-*/trainer_state.json")]
    return str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None


def main() -> None:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8"), verbose=False)["input_ids"]
    samples = cut_into_samples(tokens, options.tokens)
    if len(samples) < 5:
        raise SystemExit(f"{options.text} is too short: it needs {5 * options.tokens} tokens")
    held_out, training = samples[: len(samples) // 5], samples[len(samples) // 5 :]

    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.lr,
        logging_steps=5,
        save_steps=options.steps_per_checkpoint,
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(
        model,
        arguments,
        data_collator=default_data_collator,
        train_dataset=training,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=newest_checkpoint(options.output))
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.2f} -> {after:.2f} ({arguments.world_size} ranks)")


if __name__ == "__main__":
    main()
