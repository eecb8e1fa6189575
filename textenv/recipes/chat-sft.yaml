# RLHF, step 1 (textenv sft): teach SmolLM2-135M-Instruct to answer in a sentence or two.
command: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../tasks/data/chat_demonstrations.jsonl
lora: {rank: 8}
learning_rate: 1e-3
schedule: {warmup_steps: 3, decay: linear}
n_epochs: 2
