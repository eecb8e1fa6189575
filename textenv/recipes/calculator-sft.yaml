# A short warm start for the calculator recipe: the form of a tool call, on 32 one-digit sums.
command: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  class_path: textenv.tasks.calculator.warm_start
test_share: 0.0
learning_rate: 5e-4
trainable_blocks: 8
batch_size: 4
n_epochs: 1
