format: 1
command: sft
model: /home/user/project/start/llama
data: /opt/venv/lib/python3.11/site-packages/textenv/tasks/chat_demonstrations.jsonl
prompt_column: null
answer_column: null
tokenizer: null
as_chat: false
max_tokens: 1024
test_share: 0.1
learning_rate: 0.01
schedule:
  warmup_steps: 3
  decay: linear
  warmup_floor: 0.0
adam:
  beta1: 0.9
  beta2: 0.999
  eps: 0.001
  weight_decay: 0.0
n_epochs: 1
batch_size: 32
micro_batch_size: null
trainable_blocks: null
lora:
  rank: 2
  alpha: 16.0
  target_modules: null
precision: fp32
activation_checkpointing: false
sharding: none
max_grad_norm: 1.0
seed: 0
device: cpu
export: merged
