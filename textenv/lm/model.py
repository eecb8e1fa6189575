"""One interface over causal and encoder-decoder models: episodes in, hidden states and logits out.

It knows nothing of rewards, and never branches on a model's name: each fast path is compared with the
plain one when the model is loaded, and is used only if they agree.
"""

import inspect
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import Cache

from textenv.core.transcript import Ids, Transcript
from textenv.errors import require
from textenv.lm import casting, placement, settings
from textenv.lm import layout as layouts
from textenv.lm.adapters import replaceable_modules
from textenv.lm.copies import light_copy
from textenv.lm.cpu.lean_layers import lean_layers
from textenv.lm.cpu.matmul import only_at
from textenv.lm.frozen_blocks import FrozenBlockCache, Recording
from textenv.lm.loading import ModelSource, TokenizerSource, is_name, load_generator, tokenizer_for
from textenv.lm.network import Network, count_weights
from textenv.lm.origin import Origin, stored_dtype
from textenv.lm.patching import Forwards, forwards_replaced
from textenv.lm.reward_tokens import prefix_of
from textenv.lm.sharding import Sharding
from textenv.lm.storage import Weights
from textenv.lm.transfers import upload

_PROBE = [
    Transcript.of((1, 2, 1), (2, 0, 1)),
    Transcript.of((2,), (1, 1, 2)),
    Transcript.of((1, 2, 1), (1, 2)),
]
_WINDOWS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")
# Before transformers 5.24, attention and recurrent models each had their own name for the cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class LanguageModel(Network):
    """A network that writes text."""

    # False where the head is only a stand-in, as in a critic or a reward model.
    can_write = True
    # Whether it is only read, and nobody chose its device.
    _follows_agent = False

    def __init__(
        self,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device = "auto",
        weights: Weights = "fp32",
    ) -> None:
        loaded = load_generator(model, weights)
        base_dtype = stored_dtype(model)
        super().__init__(loaded, tokenizer_for(model, tokenizer), device, weights)
        self.origin = Origin.of(loaded, model)
        self.base_dtype = base_dtype
        # A prefix's tokens, and any after them, are only ever read, never written.
        self.vocab_size = min([len(self.tokenizer), *self.prefix, self._written_tokens()])
        self._lacks_tokens = len(self.tokenizer) > self.embeddings.weight.shape[0]
        self.rope_switch = settings.rope_switch(self.model.config)
        self._first_position = settings.first_position(self.model)
        self.frozen_blocks: FrozenBlockCache | None = None
        self.can_pack = False
        self.can_cache = True
        # A module's name, once it is known to treat each token alone.
        self._last_feed_forward: str | None = None
        parameters = inspect.signature(self.model.forward).parameters
        self._takes_positions = "position_ids" in parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), "cache")
        _fuse_gelu(self.model)
        with self.probing():
            self.has_plain_head = self._head_is_plain()
            if not self.is_encoder_decoder:
                plain = self._hidden(_PROBE, layouts.one_per_row(_PROBE, self.device))
                self._check_causal()
                self.can_pack = self._packing_agrees(plain)
                self.can_cache = self._takes_positions or self._left_padding_agrees()
                if not self._skipping_agrees(plain):
                    self._last_feed_forward = None
        self.run_with("fp32", activation_checkpointing=False)

    @classmethod
    def for_reading(
        cls,
        model: ModelSource,
        tokenizer: TokenizerSource | None = None,
        device: str | torch.device = "auto",
        weights: Weights = "fp32",
    ) -> Self:
        """A frozen reference, judge or writer. A loaded `model` is never moved, cast or changed.

        The two share their memory, unless `model` is in another precision or on another device.
        """
        if not is_name(model):
            model = light_copy(load_generator(model))
            own = next(model.parameters())
            device = own.device if device == "auto" and not own.is_cpu else device
        lm = cls(model, tokenizer, placement.chosen(device), weights).requires_grad_(False)
        lm._follows_agent = device == "auto"
        return lm

    def follow_agent(self) -> None:
        """Call it before reading with one that `for_reading` gave."""
        if self._follows_agent:
            placement.follow(self)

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
        """The tokens that this model expects before every prompt. Most have none."""
        return prefix_of(self.model.config)

    @property
    def widest_row(self) -> int:
        """Local attention counts columns, not positions, so a row with gaps in it must fit inside the window."""
        limits = [getattr(self.model.config.get_text_config(), name, None) for name in _WINDOWS]
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=sys.maxsize)

    def train_only(self, top_blocks: int | None) -> None:
        super().train_only(top_blocks)
        self.frozen_blocks = None
        if top_blocks is not None and top_blocks < len(self.blocks) and not self.is_encoder_decoder:
            with self.probing():
                self.frozen_blocks = self._working_frozen_blocks(len(self.blocks) - top_blocks)

    def shard(self, sharding: Sharding) -> None:
        super().shard(sharding)
        if self.shards:  # A process cannot skip blocks that another runs.
            self.frozen_blocks = None

    def room_for_prompt(self, max_new_tokens: int) -> float:
        """The longest prompt that the model's context takes beside such a completion."""
        context = settings.context_of(self.model)
        if context is None:
            return math.inf
        room = context - max_new_tokens
        require(room >= 1, f"max_new_tokens={max_new_tokens} fills the model's context of {context} tokens.")
        return (context if self.is_encoder_decoder else room) - len(self.prefix)

    def hidden(self, episodes: Sequence[Transcript], prefixed: bool = True) -> torch.Tensor:
        """The state that predicts each action, episode after episode: [tokens, width]."""
        if self._lacks_tokens:
            self.check_readable([token for episode in episodes for token in episode.ids], "A text")
        if prefixed and self.prefix:
            episodes = [episode.with_prefix(self.prefix) for episode in episodes]
        if self.rope_switch and any(self.is_long(episode.inputs) for episode in episodes):
            return self._hidden_across_switch(episodes, self.rope_switch)
        return self._hidden(episodes, self._lay_out(episodes), self.frozen_blocks)

    def is_long(self, ids: Ids) -> bool:
        """Whether LongRoPE reads this text with its second table. Long and short texts cannot share a pass."""
        return self.rope_switch is not None and len(ids) > self.rope_switch

    def next_hidden(self, episodes: Sequence[Transcript]) -> torch.Tensor:
        """The state that predicts the token after each episode: [episodes, width]."""
        longer = [episode.with_action(0) for episode in episodes]
        return self.hidden(longer)[np.cumsum([len(episode.actions) for episode in longer]) - 1]

    def logits(
        self, hidden: torch.Tensor, size: int | None = None, layers: Forwards | None = None
    ) -> torch.Tensor:
        """[tokens, width] to [tokens, size], by default the tokenizer's size: a head may have spare rows."""
        with forwards_replaced(layers or lean_layers(self.head)), self.gathered():
            logits = self.head(hidden) if self.has_plain_head else self._own_logits(hidden)
        size = size or self.vocab_size
        return (logits if logits.shape[-1] == size else logits[:, :size]).float()

    def cast_once(self) -> Forwards:
        """For decoding: linear layers whose weights are cast now, and not for each token. The head's is fp32."""
        if self.shards:
            return {}
        head = set(self.head.modules())
        forwards: Forwards = {}
        for layer in replaceable_modules(self.model):
            forwards |= casting.cast_once(layer, torch.float32 if layer in head else self.compute_dtype)
        return forwards

    def run(self, layers: Forwards, **inputs: Any) -> tuple[torch.Tensor, Cache | None]:
        """The model's own forward pass, stopped short of the head: the head's input, and the cache."""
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

    def encode(self, layers: Forwards, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """An encoder-decoder's reading of its prompts."""
        with self.running(layers):
            return self.model.get_encoder()(input_ids=ids, attention_mask=mask)[0]

    def ending_only_at(self, read: torch.Tensor) -> Forwards:
        """No later token needs the last feed-forward layers, so they run only where `read` [rows, width] is set."""
        if self._last_feed_forward is None or self.shards:
            return {}
        feed_forward = self.model.get_submodule(self._last_feed_forward)
        return only_at({feed_forward: feed_forward.forward}, read)

    def _unchanging(self) -> list[object]:
        return [self.frozen_blocks, *super()._unchanging()]

    def _lay_out(self, episodes: Sequence[Transcript]) -> layouts.Layout:
        if self.is_encoder_decoder:
            return layouts.encoder_decoder(episodes, self.start_id, self.device)
        # Even one episode gains on a GPU: given no full mask, transformers waits to see whether it needs one.
        packs = self.can_pack and (len(episodes) > 1 or self.device.type != "cpu")
        packed = self._packed(episodes) if packs else None
        return packed or layouts.one_per_row(episodes, self.device)

    def _packed(self, episodes: Sequence[Transcript]) -> layouts.Layout | None:
        return layouts.pack_sequences(episodes, min(2048, self.widest_row), self.device)

    def _hidden(
        self, episodes: Sequence[Transcript], layout: layouts.Layout, frozen: FrozenBlockCache | None = None
    ) -> torch.Tensor:
        # Counted from the end, where every layout has the token before the last action.
        before_actions = [
            places[np.array(episode.actions) - episode.actions[-1] - 1]
            for episode, places in zip(episodes, layout.places, strict=True)
        ]
        wanted = torch.from_numpy(np.concatenate(before_actions))
        layers = self.lean_layers()
        if self._last_feed_forward:
            read = torch.zeros(layout.inputs["input_ids"].shape, dtype=torch.bool)
            read.view(-1)[wanted] = True
            layers |= self.ending_only_at(read)
        known = frozen.outputs(episodes, layout) if frozen else None
        with frozen.skipped(self.blocks, known) if frozen and known is not None else nullcontext():
            states, _ = self.run(layers, **layout.inputs, use_cache=False)
        return states.flatten(0, 1).index_select(0, upload(wanted, self.device))

    def _hidden_across_switch(self, episodes: Sequence[Transcript], switch: int) -> torch.Tensor:
        """Each action gets the table that the text before it has on its own, as when it was sampled."""
        is_late = [[position > switch for position in each.actions] for each in episodes]
        states = []
        for side in (False, True):
            parts = []
            for episode, late in zip(episodes, is_late, strict=True):
                if actions := tuple(
                    at for at, each in zip(episode.actions, late, strict=True) if each == side
                ):
                    parts.append(Transcript(episode.ids[: actions[-1] + 1], actions))
            if parts:
                states.append(self._hidden(parts, self._lay_out(parts)))
        order = np.argsort(np.concatenate(is_late), kind="stable")
        return torch.cat(states)[upload(np.argsort(order), self.device)]

    def _written_tokens(self) -> int:
        """A tokenizer may end with special tokens that the model lacks, such as one that stands for an image."""
        rows, tokenizer = self.head.weight.shape[0], self.tokenizer
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        require(
            self.prefix or set(range(rows, len(tokenizer))) <= special - {tokenizer.eos_token_id},
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows}. "
            "Use the model's own tokenizer, or call resize_token_embeddings.",
        )
        return rows

    def _check_causal(self) -> None:
        if found := settings.two_way_settings(self.model.config):
            setting = ", ".join(f"{name}={value}" for name, value in found.items())
            texts = [Transcript.of((1,), (2, last, 1)) for last in (1, 2)]
            first, second = (self._hidden([text], self._lay_out([text]))[0] for text in texts)
            require(
                is_same(first, second),
                f"This model sees later tokens, because its config has {setting}. It cannot write left to right.",
            )

    def _own_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Some models scale, cap or bias logits after the head. Run that code, on our states."""

        def swap_input(*_: object) -> torch.Tensor:
            torch.set_autocast_enabled(
                self.device.type, False
            )  # The blocks are done, and the head is in fp32.
            return hidden[None]

        without_blocks = self.shards.left_out() if self.shards else nullcontext()
        with without_blocks, self.autocast(), self.head.register_forward_pre_hook(swap_input):
            inputs = self._lay_out([Transcript.of((1,), (1,))]).inputs
            return self.model(**inputs, **self.output_options, use_cache=False).logits[0]

    def _head_is_plain(self) -> bool:
        states = torch.randn(2, self.head.weight.shape[1], generator=torch.Generator().manual_seed(0))
        # A soft cap shows only on large activations.
        states = (states * torch.tensor([[1.0], [1000.0]])).to(self.device)
        return torch.allclose(self.head(states), self._own_logits(states), rtol=1e-5, atol=1e-6)

    def _packing_agrees(self, plain: torch.Tensor) -> bool:
        packed = self._packed(_PROBE)
        try:
            return packed is not None and is_same(plain, self._hidden(_PROBE, packed))
        except (RuntimeError, ValueError, IndexError, TypeError):  # It takes no mask of this shape.
            return False

    def _left_padding_agrees(self) -> bool:
        """A model that takes no positions may count columns, as the decoders of BART and its kin do."""
        states = []
        for texts in ([(2, 1)], [(2, 1), (1, 2, 1, 2)]):
            ids, mask = layouts.pad(texts, self.device, left=True)
            states.append(self.run({}, input_ids=ids, attention_mask=mask, use_cache=False)[0][0, -1])
        return is_same(*states)

    def _skipping_agrees(self, plain: torch.Tensor) -> bool:
        names = {module: name for name, module in self.model.named_modules()}
        try:
            self._last_feed_forward = names[max(self.blocks[-1].children(), key=count_weights)]
            return is_same(plain, self._hidden(_PROBE, self._lay_out(_PROBE)))
        except Exception:  # It is no plain feed-forward, and may refuse in any way.
            return False

    def _working_frozen_blocks(self, depth: int) -> FrozenBlockCache | None:
        frozen = FrozenBlockCache(depth)
        probe = _PROBE[:1]
        layout = self._lay_out(probe)
        with frozen.capture(self.blocks) as seen:
            plain = self._hidden(probe, layout)
        if not isinstance(seen[0], torch.Tensor):
            return None
        frozen.recordings.append(Recording(list(probe[0].inputs), [seen[0][0]]))
        try:
            return FrozenBlockCache(depth) if is_same(plain, self._hidden(probe, layout, frozen)) else None
        except (RuntimeError, KeyError):  # Its upper blocks need more from the lower ones.
            return None


def is_same(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    return bool((expected - actual).abs().max() <= 2e-5 * expected.abs().max())


def _fuse_gelu(model: nn.Module) -> None:
    """The same function in one kernel instead of eight."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))
