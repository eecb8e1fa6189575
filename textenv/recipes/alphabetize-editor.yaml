# Teach flan-t5-small to revise a sorted list as a critique says: the task model of alphabetize-lm.
command: sft
model: google/flan-t5-small
data:
  class_path: textenv.tasks.critique.editor_examples
  init_args:
    domain: alphabetize
    prompts:
      class_path: textenv.tasks.alphabetize.edited_lists
      init_args:
        count: 5200
test_share: 0.02
learning_rate: 7e-4
schedule:
  warmup_steps: 10
  decay: linear
batch_size: 16
n_epochs: 1
