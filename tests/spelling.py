"""Small tokenizers of each real kind, built in memory."""

import re
import string

import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>"]
KINDS = ["bytes", "metaspace", "always_metaspace", "prepend", "wordpiece"]
TAG = re.compile(r"<\|[\w.]+\|?>|<\w+\|>|<｜[^<>]+｜>|</?[a-z_]+>|\[/?[A-Z_]+\]")  # noqa: RUF001


def tokenizer(kind="bytes", template=CHATML, around=None, tags=("<|im_start|>", "<|im_end|>")):
    core = {"bytes": _bytes, "wordpiece": _wordpiece}.get(kind, _sentencepiece)(kind)
    if around:
        core.post_processor = processors.TemplateProcessing(around, special_tokens=[("<s>", 1), ("</s>", 2)])
    built = tf.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
    built.add_tokens(list(tags), special_tokens=True)
    return built


def for_template(template):
    """Byte-level, with every tag that the template writes as one token."""
    return tokenizer(template=template, tags=sorted(set(TAG.findall(template))))


def _bpe(alphabet, merges):
    tokens = [*SPECIAL, *alphabet, *map("".join, merges)]
    return Tokenizer(
        models.BPE({token: index for index, token in enumerate(tokens)}, merges, unk_token="<unk>")
    )


def _bytes(_):
    merges = [("Ċ", "Ċ"), ("Ġ", "b"), ("<", "|"), ("|", ">"), ("h", "i")]
    core = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(kind):
    core = _bpe(["▁", *string.printable.replace(" ", "")], [("▁", "a"), ("▁", "b"), ("h", "i")])
    if kind == "prepend":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        scheme = "first" if kind == "metaspace" else "always"
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return core


def _wordpiece(_):
    letters = string.ascii_letters + string.digits
    tokens = [*SPECIAL, *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    core = Tokenizer(
        models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="<unk>")
    )
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    return core
