"""Tiny random vision-language models, with their processors, and what plain transformers makes of a chat."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models

LETTERS = ["<eos>", "<bos>", "<unk>", *' \n:?abcdefghijklmnopqrstuvwxyz<>{}/_,"']
MARKS = {
    "idefics3": "<image>",
    "llava": "<image>",
    "gemma3": "<boi>",
    **dict.fromkeys(["qwen2_vl", "qwen3_vl", "qwen3_5"], "<boi><image><eoi>"),
}
SPECIAL = ["<image>", "<boi>", "<eoi>", "<video>", "<fake_token_around_image>", "<end_of_utterance>"]
SPECIAL += ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]
IMAGE, BOI, EOI, VIDEO = range(len(LETTERS), len(LETTERS) + 4)
TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<eos>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "initializer_range": 0.1}
_TEXT = _SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
_TEXT |= {"vocab_size": len(LETTERS + SPECIAL), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 2}
_TOWER = _SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}


def picture(seed, size=(16, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def ask(*parts, role="user"):
    """A message of texts and images."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    return {
        "role": role,
        "content": [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)],
    }


def tokenizer(family="idefics3"):
    core = Tokenizer(
        models.BPE({letter: index for index, letter in enumerate(LETTERS)}, [], unk_token="<unk>")
    )
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        bos_token="<bos>",
        pad_token="<unk>",
        unk_token="<unk>",
        extra_special_tokens=names,
        chat_template=TEMPLATE.replace("MARK", MARKS[family]),
    )


def processor(family="idefics3"):
    square = {"height": 8, "width": 8}
    if family == "idefics3":
        kind, options = tf.Idefics3Processor, {"image_seq_len": 4}
        images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    elif family == "llava":
        kind = tf.LlavaProcessor
        options = {
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        }
        images = tf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=square)
    elif family == "gemma3":
        kind, options = tf.Gemma3Processor, {"image_seq_length": 4}
        images = tf.Gemma3ImageProcessorPil(size=square)
    else:
        kind, options = tf.Qwen2VLProcessor if family == "qwen2_vl" else tf.Qwen3VLProcessor, {}
        # Its part for video needs torchvision.
        kind = type(
            kind.__name__, (kind,), {"get_attributes": staticmethod(lambda: ["image_processor", "tokenizer"])}
        )
        images = tf.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 256})
    own = tokenizer(family)
    return kind(image_processor=images, tokenizer=own, chat_template=own.chat_template, **options)


def model(family="idefics3"):
    text, tower = _TEXT, _TOWER
    options = {"idefics3": {"scale_factor": 1}, "gemma3": {"mm_tokens_per_image": 4}}.get(family, {})
    if family.startswith("qwen"):
        rope = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [2, 3, 3],
            "partial_rotary_factor": 1.0,
        }
        text = text | {"rope_parameters": rope}
        options = {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
        tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "initializer_range": 0.1}
        tower |= (
            {"embed_dim": 32} if family == "qwen2_vl" else {"out_hidden_size": 32, "intermediate_size": 48}
        )
        tower |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
        text |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    config = tf.AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(tower), **options)
    config.image_token_id = IMAGE
    torch.manual_seed(0)
    built = tf.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for weight in built.parameters():  # Gemma's projection starts at zero.
            if weight.ndim > 1 and not weight.any():
                weight.normal_(std=0.1)
    return built


def saved(folder, family="idefics3"):
    model(family).save_pretrained(folder)
    processor(family).save_pretrained(folder)
    return str(folder)


def plain_log_probs(built, own_processor, transcript, pictures):
    """One unbatched pass through the processor and the model's own forward, from the transcript's text."""
    text = own_processor.tokenizer.decode(list(transcript.ids))
    for each in pictures:
        written = own_processor(text=[own_processor.image_token], images=[[each]])["input_ids"][0]
        text = text.replace(own_processor.tokenizer.decode(written), "\0", 1)
    text = text.replace("\0", own_processor.image_token)
    inputs = own_processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == list(map(int, transcript.ids))
    log_probs = built(**inputs).logits[0].log_softmax(1)
    return log_probs[np.array(transcript.actions) - 1, list(transcript.completion)]
