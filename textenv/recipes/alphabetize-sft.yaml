# A short warm start for the alphabetize recipe: 320 gold critiques, seen once.
command: sft
model: google/flan-t5-small
data:
  class_path: textenv.tasks.critique.warm_start
  init_args:
    domain: alphabetize
    count: 320
test_share: 0.0
learning_rate: 5e-4
batch_size: 16
n_epochs: 1
