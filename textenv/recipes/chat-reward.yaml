# RLHF, step 2 (textenv train-reward): learn to prefer warm, concrete answers.
command: train-reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ../tasks/data/chat_pairs.jsonl
lora: {rank: 8}
learning_rate: 1e-3
schedule: {warmup_steps: 3, decay: linear}
n_epochs: 2
