"""Fine-tunes a Llama (random weights) with LoRA and Hugging Face's Trainer, as if on a card of 10 GiB.

lora.py [BATCH] [--checkpoint]
"""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

LENGTH, VOCABULARY, WHOLE_BATCH = 1024, 32000, 16


def main(batch, checkpoint=False):
    torch.cuda.set_per_process_memory_fraction(10 * 2**30 / torch.cuda.mem_get_info()[1])
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 12}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).bfloat16()
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(VOCABULARY, (64, LENGTH))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=max(1, WHOLE_BATCH // batch),
            gradient_checkpointing=checkpoint,
            max_steps=3,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else WHOLE_BATCH, "--checkpoint" in sys.argv)
