# Teach SmolVLM to name the colour of the largest shape in a picture, with GRPO. It needs textenv[images].
model: HuggingFaceTB/SmolVLM-256M-Instruct
algo: grpo
total_timesteps: 2048
env:
  id: TextGen-Shapes-v0
  # One tile of 256 pixels, which is 16 tokens. By default, the processor makes 17 tiles of 64.
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
wrappers:
  # The untrained model is held to the four answers too, so nothing is gained from their form.
  - class_path: textenv.wrappers.vector.ActionMask
    init_args:
      allowed_tokens: [" Red", " Green", " Blue", " Yellow"]
      min_new_tokens: 1
agent:
  n_envs: 128
  group_size: 16
  trainable_blocks: 10
  learning_rate: 5e-5
  schedule:
    decay: linear
  kl_coef: 0.0
eval:
  n_prompts: 160
  sampling:
    top_p: 1.0
  perplexity_model: null
  kl_samples: 0
