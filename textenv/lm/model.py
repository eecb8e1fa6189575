"""One interface over causal and encoder-decoder models: episodes in, hidden states and logits out.

It knows nothing of rewards, and never branches on a model's name: each fast path is compared with the
plain one when the model is loaded, and is used only if they agree.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from textenv.core import processor
from textenv.core.image_tokens import ImageToken, find_images
from textenv.core.transcript import Ids, Transcript
from textenv.errors import InputError, require
from textenv.lm.devices import capacity, device_for_reading, upload
from textenv.lm.export.origin import Origin, stored_dtype
from textenv.lm.forward import packing
from textenv.lm.forward.frozen_blocks import FrozenBlockCache, Recording
from textenv.lm.forward.in_place import in_place_layers
from textenv.lm.forward.linear import only_at
from textenv.lm.load import casting, settings
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.loading import ModelSource, TokenizerSource, is_name, load_generator, tokenizer_for
from textenv.lm.modules import Forwards, forwards_replaced, light_copy
from textenv.lm.network import Network, count_weights
from textenv.lm.sharding import Sharding
from textenv.lm.vision import Vision

# Attention other than torch's costs the square of a packed row's width.
MAX_DENSE_WIDTH = 1024
# Torch's obeys the mask whatever the window, but some models change in other ways beyond this column.
MAX_COLUMNS_PAST_WINDOW = 4096
# A pass may keep this many bytes for its backward pass on a CPU, and a quarter of a GPU's memory.
CPU_ACTIVATION_BYTES = 2**32
# Recurrent layers use one algorithm for a text and another for a step, and the two round differently.
_CACHE_TOLERANCE = 2e-4
_LOW_PRECISION_TOLERANCE = 5e-2
# The first and the last share their prompt.
_PROBE = [
    Transcript.of((1, 2, 1), (2, 0, 1)),
    Transcript.of((2,), (1, 1, 2)),
    Transcript.of((1, 2, 1), (1, 2)),
]
_KV_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_WINDOWS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")
# Before transformers 5.24, attention and recurrent models each had their own name for the cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_NO_IMAGE = (
    "A text holds an image's placeholder token, but not its image. Give images as parts of chat messages. "
    "`predict` and stock SB3 see only observations, which hold no images, and a wrapper must pass `info` on."
)


class LanguageModel(Network):
    """A network that writes text.

    :param images: with False, it will be given none, so a vision tower is left out if the text model has a class
    """

    # False where the head is only a stand-in, as in a critic or a reward model.
    can_write = True

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device = "auto",
        weights: WeightDtype = "fp32",
        images: bool = True,
    ) -> None:
        loaded = load_generator(model, weights, images)
        base_dtype = stored_dtype(model)
        super().__init__(loaded, tokenizer_for(model, tokenizer), device, weights)
        self.origin = Origin.of(loaded, model)
        self.base_dtype = base_dtype
        # A prefix's tokens, and any after them, are only ever read, never written.
        self.vocab_size = min([len(self.tokenizer), *self.prefix, self._written_tokens()])
        self._lacks_tokens = len(self.tokenizer) > self.embeddings.weight.shape[0]
        self.rope_switch = settings.rope_switch(self.model.config)
        self._first_position = settings.first_position(self.model)
        has_tower = images and hasattr(self.model.config, "vision_config") and not self.is_encoder_decoder
        self.vision = Vision() if has_tower else None
        self.frozen_blocks: FrozenBlockCache | None = None
        self.can_pack = False
        self.can_cache = True
        # For each faster way to decode that has been tried, why it fails, or None.
        self.decoding_faults: dict[str, str | None] = {}
        # The name of the last block's MLP, once it is known to treat each token alone.
        self._last_mlp: str | None = None
        parameters = inspect.signature(self.model.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._attends = True
        self._depth = sum(map(len, self.stacks))
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "cache")
        _fuse_gelu(self.model)
        try:
            with self.probing():
                self.has_plain_head = self._head_is_plain()
                if not self.is_encoder_decoder:
                    self._probe_fast_paths()
        except (IndexError, TypeError) as error:
            raise InputError(f"textenv cannot run {type(self.model).__name__} on text: {error}") from error
        self.run_with("fp32", activation_checkpointing=False)

    @classmethod
    def for_reading(
        cls,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device = "auto",
        weights: WeightDtype = "fp32",
    ) -> Self:
        """Loads a frozen reference, judge or writer. A loaded `model` is never moved, cast or changed.

        The two share their memory, unless `model` is in another precision or on another device.
        """
        if not is_name(model):
            model = light_copy(load_generator(model))
            device = device_for_reading(model, device)
        return cls(model, tokenizer, device, weights).requires_grad_(False)

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    @property
    def start_id(self) -> int:
        """The token that an encoder-decoder's decoder reads first. It is never an action."""
        start = self.model.generation_config.decoder_start_token_id
        return self.model.config.decoder_start_token_id if start is None else start

    @property
    def prefix(self) -> Ids:
        """The tokens that stand before every prompt: the best reward token if Quark trained it, else none."""
        return tuple(getattr(self.model.config, "reward_token_ids", ())[:1])

    @property
    def max_row_width(self) -> int:
        """The limit on a row that is packed or has gaps. Local attention counts columns, not positions."""
        limits = [getattr(self.model.config.get_text_config(), name, None) for name in _WINDOWS]
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=sys.maxsize)

    @property
    def uses_sdpa(self) -> bool:
        """Whether its attention is torch's own, with nothing added."""
        return self.model.config.get_text_config()._attn_implementation == "sdpa"

    @property
    def tokens_per_pass(self) -> int:
        """How many tokens one pass with gradients can take."""
        room = None if self.device.type == "cpu" else capacity(self.device)
        # A block keeps about 20 vectors for a token, or with checkpointing only its input.
        vectors = self._depth + 20 if self.activation_checkpointing else self._depth * 20
        each = vectors * self.head.weight.shape[1] * self.compute_dtype.itemsize
        return min(max((room // 4 if room else CPU_ACTIVATION_BYTES) // each, 2**9), 2**15)

    @property
    def tower_weights(self) -> set[nn.Parameter]:
        if self.vision is None or not processor.settings_of(self.tokenizer):
            return set()
        text = nn.ModuleList([self.model.get_decoder(), self.embeddings, self.head])
        return set(self.model.parameters()) - set(text.parameters())

    def train_only(self, top_blocks: int | None, vision: bool = False) -> None:
        super().train_only(top_blocks, vision)
        if self.vision:
            self.vision.caches = not vision
        self.frozen_blocks = None
        if top_blocks is not None and top_blocks < len(self.blocks) and not self.is_encoder_decoder:
            with self.probing():
                self.frozen_blocks = self._working_frozen_blocks(len(self.blocks) - top_blocks)

    def shard(self, sharding: Sharding) -> None:
        super().shard(sharding)
        if self.shards:  # A process cannot skip blocks that another runs.
            self.frozen_blocks = None

    def room_for_prompt(self, max_new_tokens: int) -> float:
        """Returns the longest prompt that fits in the model's context beside such a completion."""
        context = settings.context_of(self.model)
        if context is None:
            return math.inf
        room = context - max_new_tokens
        require(room >= 1, f"max_new_tokens={max_new_tokens} fills the model's context of {context} tokens.")
        return (context if self.is_encoder_decoder else room) - len(self.prefix)

    def check_images(self, texts: Sequence[Transcript]) -> None:
        """Refuses images that this model cannot read, and placeholders that have lost their image."""
        placeholder = getattr(self.model.config, "image_token_id", None)
        for text in texts:
            if text.images:
                self._check_image(text.images[0].token)
            if self.vision and placeholder in text.ids:
                require(text.ids.count(placeholder) == text.completion.count(placeholder), _NO_IMAGE)

    def with_images(
        self, inputs: dict[str, Any], texts: Sequence[Transcript], places: Sequence[np.ndarray]
    ) -> tuple[dict[str, Any], Forwards]:
        """Returns the inputs of a pass over whole `texts`, and the layers that put in their images."""
        return self.vision.add_images(self, inputs, texts, places) if self.vision else (inputs, {})

    def hidden(self, episodes: Sequence[Transcript], prefixed: bool = True) -> torch.Tensor:
        """Returns the state that predicts each action, episode after episode: [tokens, width]."""
        if self._lacks_tokens:
            self.check_readable([token for episode in episodes for token in episode.ids], "A text")
        self.check_images(episodes)
        if prefixed and self.prefix:
            episodes = [episode.with_prefix(self.prefix) for episode in episodes]
        if self.rope_switch and any(episode.actions[-1] > self.rope_switch for episode in episodes):
            return self._hidden_across_switch(episodes, self.rope_switch)
        return self._hidden_in_passes(episodes, self.frozen_blocks)

    def micro_batcher(
        self, texts: Sequence[Sequence[Transcript]]
    ) -> Callable[[Sequence[int]], list[list[int]]]:
        """Returns a function that cuts rows into runs whose activations fit. `texts` has each row's segments."""

        def split(rows: Sequence[int]) -> list[list[int]]:
            keys = [[each.ids for each in texts[row]] for row in rows]
            # With room for less than this, a long prompt would be read again for each of its answers.
            least = 3 * max((len(key) for each in keys for key in each), default=0) // 2
            budget = max(least, self.tokens_per_pass)
            runs = packing.split_by_tokens(keys, budget, self.can_pack, largest_first=True)
            return [list(rows[run.start : run.stop]) for run in runs]

        return split

    def plan_passes(self, keys: Sequence[Ids], max_width: int) -> list[tuple[list[int], bool]]:
        """Divides texts among passes with little or no padding. Returns each one's texts, and whether it packs.

        :param max_width: of a packed row
        """
        budget = self.tokens_per_pass
        max_width = min(max_width, sys.maxsize if self.uses_sdpa else MAX_DENSE_WIDTH)
        needs_own_mask = self.vision and self.vision.token_types and any(map(find_images, keys))
        longest = min(max_width, self.max_row_width) if self.can_pack and not needs_own_mask else 0
        packed = sorted((at for at, key in enumerate(keys) if len(key) <= longest), key=keys.__getitem__)
        width = min(max_width, max([budget, *(3 * len(keys[at]) // 2 for at in packed)]))
        runs = packing.split_by_tokens([[keys[at]] for at in packed], width, largest_first=True)
        buckets = packing.split_by_length(
            {at: len(key) for at, key in enumerate(keys) if len(key) > longest}, budget
        )
        return [(packed[run.start : run.stop], True) for run in runs] + [(each, False) for each in buckets]

    def next_hidden(self, episodes: Sequence[Transcript]) -> torch.Tensor:
        """Returns the state that predicts the token after each episode: [episodes, width]."""
        longer = [episode.with_action(0) for episode in episodes]
        return self.hidden(longer)[np.cumsum([len(episode.actions) for episode in longer]) - 1]

    def logits(
        self, hidden: torch.Tensor, size: int | None = None, layers: Forwards | None = None
    ) -> torch.Tensor:
        """Maps [tokens, width] to [tokens, size], by default the tokenizer's size. A head may have spare rows."""
        with forwards_replaced(layers or self.head_layers()), self.gathered():
            logits = self.head(hidden) if self.has_plain_head else self._own_logits(hidden)
        size = size or self.vocab_size
        return (logits if logits.shape[-1] == size else logits[:, :size]).float()

    def head_layers(self) -> Forwards:
        """Returns a faster forward for the head, where there is one."""
        if self.precision == "bf16" and casting.has_fp32_sums(self.head):
            return {self.head: lambda states: casting.fp32_sums(states, self.head.weight, self.head.bias)}
        return in_place_layers(self.head)

    def run(self, layers: Forwards, **inputs: Any) -> tuple[torch.Tensor, Cache | None]:
        """Runs the model's own forward pass without its head. Returns the head's input and the cache."""
        seen = []

        def keep_input(_: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
            seen.append(args[0])
            return args[0][:, :0]

        if self.model.training:
            self.eval()
        if not self._takes_positions:
            inputs.pop("position_ids", None)
        elif self._first_position and "position_ids" in inputs:
            inputs["position_ids"] = inputs["position_ids"] + self._first_position
        if "cache" in inputs:
            inputs[self._cache_name] = inputs.pop("cache")
        if self.precision != "fp32":  # Autocast would cast the head's whole weight, for no token.
            layers = layers | {
                self.head: lambda states: states.new_empty(len(states), 0, len(self.head.weight))
            }
        with self.running(layers), self.head.register_forward_pre_hook(keep_input):
            outputs = self.model(**inputs, **self.output_options)
        return seen[0].float(), outputs.get(self._cache_name)

    def step_inputs(self, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
        """Returns the inputs that read `ids` over a cache. They are the last columns of `mask`."""
        start = mask.shape[1] - ids.shape[1]
        # A recurrent model has its past in its state, and takes a mask of the new tokens alone.
        own = mask if self._attends else mask[:, start:]
        return {"input_ids": ids, "position_ids": packing.positions(mask)[:, start:], "attention_mask": own}

    def encode(self, layers: Forwards, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Runs an encoder-decoder's encoder."""
        with self.running(layers):
            return self.model.get_encoder()(input_ids=ids, attention_mask=mask)[0]

    def last_mlp_only_at(self, read: torch.Tensor) -> Forwards:
        """Runs the last MLP only where `read` [rows, width] is set, since no later token needs its output."""
        if self._last_mlp is None or self.shards:
            return {}
        mlp = self.model.get_submodule(self._last_mlp)
        return only_at({mlp: mlp.forward}, read)

    def _unchanging(self) -> list[object]:
        return [self.frozen_blocks, *super()._unchanging()]

    def _check_image(self, token: ImageToken) -> None:
        """Compares the first image's result with that of the model's own forward pass."""
        name = type(self.model).__name__
        if self.vision is None:
            raise InputError(
                f"A text holds an image, but {name} is a text model. Use a vision-language model."
            )
        require(not self.shards, "A sharded model cannot read images. Set sharding='none'.")
        if self.vision.is_checked:
            return
        with torch.no_grad():
            with self.vision.reading(self, token, stops=False) as (inputs, _):
                plain = self.run({}, **inputs)[0][0, -1]
            ids = [token if each == int(token) else each for each in inputs["input_ids"][0].tolist()]
            own = self._hidden_in_passes([Transcript.of(ids, (0,))])[0]
        require(
            is_close(plain, own, _CACHE_TOLERANCE if self.precision == "fp32" else _LOW_PRECISION_TOLERANCE),
            f"textenv cannot give images to {name}: its own forward pass reads them in another way.",
        )
        self.vision.is_checked = True

    def _arrange(self, episodes: Sequence[Transcript], packs: bool) -> packing.PassInputs:
        if self.is_encoder_decoder:
            return packing.encoder_decoder(episodes, self.start_id, self.device)
        if packs:
            return packing.pack_sequences(episodes, self.device, self.uses_sdpa)
        return packing.one_per_row(episodes, self.device)

    def _hidden_in_passes(
        self, episodes: Sequence[Transcript], frozen: FrozenBlockCache | None = None
    ) -> torch.Tensor:
        width = max(self.max_row_width, MAX_COLUMNS_PAST_WINDOW) if self.uses_sdpa else self.max_row_width
        plan = self.plan_passes([each.inputs for each in episodes], width)
        if self.shards and len(plan) > 1:  # Every process must run as many passes.
            fits = sum(each.actions[-1] for each in episodes) <= width and self.uses_sdpa
            plan = [(list(range(len(episodes))), fits and all(packs for _, packs in plan))]
        states: dict[int, torch.Tensor] = {}
        for rows, packs in plan:
            part = [episodes[row] for row in rows]
            found = self._hidden(part, self._arrange(part, packs), frozen)
            states.update(zip(rows, found.split([len(each.actions) for each in part]), strict=True))
        return torch.cat([states[row] for row in range(len(episodes))])

    def _hidden(
        self,
        episodes: Sequence[Transcript],
        packed: packing.PassInputs,
        frozen: FrozenBlockCache | None = None,
    ) -> torch.Tensor:
        # Counted from the end, where every arrangement has the token before the last action.
        before_actions = [
            places[np.array(episode.actions) - episode.actions[-1] - 1]
            for episode, places in zip(episodes, packed.places, strict=True)
        ]
        wanted = torch.from_numpy(np.concatenate(before_actions))
        inputs, layers = self.with_images(packed.inputs, episodes, packed.places)
        layers |= self.in_place_layers()
        if self._last_mlp:
            read = torch.zeros(packed.inputs["input_ids"].shape, dtype=torch.bool)
            read.view(-1)[wanted] = True
            layers |= self.last_mlp_only_at(read)
        known = frozen.outputs(episodes, packed) if frozen else None
        with frozen.skipped(self.blocks, known) if frozen and known is not None else nullcontext():
            states, _ = self.run(layers, **inputs, use_cache=False)
        return states.flatten(0, 1).index_select(0, upload(wanted, self.device))

    def _hidden_across_switch(self, episodes: Sequence[Transcript], switch: int) -> torch.Tensor:
        """Gives each action the LongRoPE table that the text before it has alone, as when it was sampled."""
        is_late = [[position > switch for position in each.actions] for each in episodes]
        states = []
        for side in (False, True):
            parts = []
            for episode in episodes:
                if actions := tuple(at for at in episode.actions if (at > switch) == side):
                    parts.append(Transcript(episode.ids[: actions[-1] + 1], actions))
            if parts:
                states.append(self._hidden_in_passes(parts))
        order = np.argsort(np.concatenate(is_late), kind="stable")
        return torch.cat(states)[upload(np.argsort(order), self.device)]

    def _written_tokens(self) -> int:
        """Returns the head's size. A tokenizer may end with special tokens that the model lacks."""
        rows, tokenizer = self.head.weight.shape[0], self.tokenizer
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        require(
            self.prefix or set(range(rows, len(tokenizer))) <= special - {tokenizer.eos_token_id},
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows}. "
            "Use the model's own tokenizer, or call resize_token_embeddings.",
        )
        return rows

    def _own_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Runs the model's own code after the head, which may scale, cap or bias the logits."""

        def swap_input(*_: object) -> torch.Tensor:
            # The blocks are done, and the head is in fp32.
            torch.set_autocast_enabled(self.device.type, False)
            return hidden[None]

        without_blocks = self.shards.left_out() if self.shards else nullcontext()
        with without_blocks, self.autocast(), self.head.register_forward_pre_hook(swap_input):
            inputs = self._arrange([Transcript.of((1,), (1,))], packs=False).inputs
            return self.model(**inputs, **self.output_options, use_cache=False).logits[0]

    def _head_is_plain(self) -> bool:
        states = torch.randn(2, self.head.weight.shape[1], generator=torch.Generator().manual_seed(0))
        # A soft cap shows only on large activations.
        states = (states * torch.tensor([[1.0], [1000.0]])).to(self.device)
        return torch.allclose(self.head(states), self._own_logits(states), rtol=1e-5, atol=1e-6)

    def _probe_fast_paths(self) -> None:
        """Refuses a model that is not causal, and turns on each fast path that agrees with the plain pass."""
        plain = self._hidden(_PROBE, packing.one_per_row(_PROBE, self.device))
        two_way = settings.two_way_settings(self.model.config)
        cause = "".join(f" Its config has {name}={value}." for name, value in two_way.items())
        require(
            is_close(plain[0], plain[6], _CACHE_TOLERANCE),
            f"{type(self.model).__name__} sees later tokens, so it cannot write left to right.{cause}",
        )
        self.can_cache = False
        # A model may refuse a cache, a mask or a changed layer in any way.
        with suppress(Exception):
            decoded, cache = self._decode_probe()
            self.can_cache = is_close(plain[[0, 3, 1, 4, 7, 5, 2]], decoded, _CACHE_TOLERANCE)
            # Any state other than keys and values would run on from one packed episode into the next.
            self.can_pack = self.can_cache and all(type(layer) in _KV_LAYERS for layer in cache.layers)
        self.can_pack = self.can_pack and self._agrees(plain)
        mlp = max(self.blocks[-1].children(), key=count_weights, default=None)
        self._last_mlp = next((name for name, module in self.model.named_modules() if module is mlp), None)
        if not self._agrees(plain):
            self._last_mlp = None

    def _agrees(self, plain: torch.Tensor) -> bool:
        with suppress(Exception):
            return is_close(plain, self._hidden(_PROBE, self._arrange(_PROBE, self.can_pack)))
        return False

    def _decode_probe(self) -> tuple[torch.Tensor, Any]:
        """Decodes the probe's texts with left padding, while rows are copied and dropped."""
        ids, mask = packing.pad([each.prompt for each in _PROBE[:2]], self.device, left=True)
        # Token 0 often has an embedding of zeros, which would hide padding that leaks.
        inputs = self.step_inputs(ids.masked_fill(mask == 0, 1), mask)
        cache: Any
        states, cache = self.run({}, **inputs, cache=None, use_cache=True)
        self._attends = any(
            hasattr(layer, "keys") for layer in getattr(cache, "self_attention_cache", cache).layers
        )
        found = [states[:, -1]]
        for rows, tokens in (([0, 1, 0], [[2], [1], [1]]), ([1, 0], [[1], [0]])):
            index, ids = upload(rows, self.device), upload(tokens, self.device)
            cache.reorder_cache(index)
            mask = torch.cat([mask[index], torch.ones_like(ids)], dim=1)
            states, cache = self.run({}, **self.step_inputs(ids, mask), cache=cache, use_cache=True)
            found.append(states[:, -1])
        return torch.cat(found), cache

    def _working_frozen_blocks(self, depth: int) -> FrozenBlockCache | None:
        frozen = FrozenBlockCache(depth)
        probe = _PROBE[:1]
        packed = self._arrange(probe, self.can_pack)
        with frozen.capture(self.blocks) as seen:
            plain = self._hidden(probe, packed)
        if not isinstance(seen[0], torch.Tensor):
            return None
        frozen.recordings.append(Recording(list(probe[0].inputs), [seen[0][0]]))
        try:
            return FrozenBlockCache(depth) if is_close(plain, self._hidden(probe, packed, frozen)) else None
        except (RuntimeError, KeyError):  # Its upper blocks need more from the lower ones.
            return None


def is_close(expected: torch.Tensor, actual: torch.Tensor, tolerance: float = 2e-5) -> bool:
    return bool((expected - actual).abs().max() <= tolerance * expected.abs().max())


def _fuse_gelu(model: nn.Module) -> None:
    """Replaces GPT-2's GELU by the same function in one kernel instead of eight."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))
