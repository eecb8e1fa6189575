"""What any transformers model needs in order to be trained: which weights learn, how it runs, how it is saved."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast, get_args

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, PreTrainedModel

from textenv import distributed
from textenv.core import processor
from textenv.errors import InputError, require, require_choice
from textenv.lm import adapters
from textenv.lm.adapters import LoRA
from textenv.lm.devices import multiplies_bf16, pick_device
from textenv.lm.export.adapter import export_adapter, write_adapter
from textenv.lm.export.model import (
    add_blocks,
    stopping_at,
    write_configs,
    write_generation_config,
    write_model,
)
from textenv.lm.export.origin import Origin
from textenv.lm.forward.in_place import in_place_layers
from textenv.lm.load import casting, deferred, dtypes, settings
from textenv.lm.load.dtypes import WeightDtype
from textenv.lm.loading import Tokenizer, place_model
from textenv.lm.modules import Forwards, emptied, forwards_replaced, light_copy
from textenv.lm.sharding import Sharding, Shards, fetched, is_sharded, on_meta

if TYPE_CHECKING:
    from peft import PeftModel

Precision = Literal["auto", "fp32", "bf16", "fp16"]

# With more weights in its blocks than this, a merged export has a file for each block.
MAX_MERGED_AT_ONCE = 2**28


class Network(nn.Module):
    """A transformers model with dropout off, and its tokenizer."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        device: str | torch.device,
        weights: WeightDtype = "fp32",
    ) -> None:
        super().__init__()
        # In a list, to stay out of `parameters()`: peft's layers are inside `model` as well.
        self._adapted = []
        if (adapted := adapters.wrapper_of(model)) is not None:
            adapters.check_trainable(adapted)
            self._adapted = [adapted]
        self.model: PreTrainedModel = adapters.base_model_of(model)
        self.weights = weights
        # Where the starting weights are stored, and in which dtype.
        self.origin: Origin | None = None
        self.base_dtype = self.model.dtype
        place_model(self.model, weights, self._top(None) if weights == "nf4" else [], pick_device(device))
        self.output_options = settings.plain_outputs(self.model)
        self.tokenizer = tokenizer
        self.precision: Precision = "fp32"
        self.activation_checkpointing = False
        self.shards: Shards | None = None
        # Where training ends an answer, and so where an export must. With no ids, the model's own stops stay.
        self.stop_ids: Collection[int] = ()
        self.stop_strings: Sequence[str] = ()
        self.eval()

    @property
    def embeddings(self) -> nn.Embedding:
        return cast(nn.Embedding, self.model.get_input_embeddings())

    @property
    def device(self) -> torch.device:
        return self.embeddings.weight.device

    @property
    def compute_dtype(self) -> torch.dtype:
        """Of the matrix products in the blocks, and so of the KV cache."""
        return dtypes.DTYPES[self.precision]

    @property
    def is_encoder_decoder(self) -> bool:
        return self.model.config.is_encoder_decoder

    @property
    def has_adapter(self) -> bool:
        return bool(self._adapted)

    @property
    def adapted(self) -> "PeftModel":
        return self._adapted[0]

    @property
    def adapter_name(self) -> str | None:
        return self._adapted[0].active_adapter if self._adapted else None

    @property
    def stacks(self) -> list[nn.ModuleList]:
        """The lists of transformer blocks: an encoder's, if there is a decoder too, and then `blocks`."""
        if self.is_encoder_decoder:
            return [_largest_list(self.model.get_encoder()), _largest_list(self.model.get_decoder())]
        # A vision tower may be the larger part of a model.
        has_tower = self.model.config.get_text_config() is not self.model.config
        return [_largest_list(self.model.get_decoder() if has_tower else self.model)]

    @property
    def blocks(self) -> nn.ModuleList:
        """The (decoder's) transformer blocks."""
        return self.stacks[-1]

    @property
    def tower_weights(self) -> set[nn.Parameter]:
        """The weights that only images pass through."""
        return set()

    def train(self, mode: bool = True) -> Self:
        """Stays in eval mode: with dropout, the policy that is trained is not the one that was sampled."""
        return super().train(False)

    def add_adapter(self, lora: LoRA, top_blocks: int | None, seed: int) -> None:
        if self._adapted:
            adapters.check_trainable(self._adapted[0], lora)
        else:
            self._adapted = [adapters.with_new_adapter(self.model, lora, self._top(top_blocks), seed)]
            self.eval()

    def train_only(self, top_blocks: int | None, vision: bool = False) -> None:
        """Trains the last `top_blocks` blocks, or with None, everything. With an adapter, only its part of that.

        :param vision: train the vision tower too
        """
        part = self.model if top_blocks is None else nn.ModuleList(self._top(top_blocks))
        chosen = set(part.parameters())
        if self._adapted:
            chosen &= adapters.learning_weights(self._adapted[0])
        else:
            adapters.check_unadapted(self.model)
            require(self.weights != "nf4", "Weights in nf4 cannot be trained. Set lora, or weights='bf16'.")
        require(
            not vision or chosen & self.tower_weights,
            "train_vision needs a vision-language model that is trained whole, with no lora or trainable_blocks.",
        )
        chosen -= set() if vision else self.tower_weights
        for weight in self.model.parameters():
            weight.requires_grad_(weight in chosen)
        dtypes.keep_fp32_masters(self.model)
        require(
            chosen,
            f"The model's adapter has no weights in the top {top_blocks} blocks. Leave trainable_blocks unset.",
        )

    def run_with(self, precision: Precision, activation_checkpointing: bool) -> None:
        """Sets how passes run. Low-precision weights are never multiplied in fp32."""
        require_choice("precision", precision, get_args(Precision))
        if precision == "auto":
            precision = "bf16" if multiplies_bf16(self.device) else "fp32"
        self.precision = "bf16" if precision == "fp32" and self.weights != "fp32" else precision
        self.activation_checkpointing = activation_checkpointing

    def shard(self, sharding: Sharding) -> None:
        """Checks that all processes hold the same weights, and shards them as `sharding` says."""
        require_choice("sharding", sharding, get_args(Sharding))
        if distributed.size() == 1:
            require(sharding == "none", "sharding needs several processes. Start them with torchrun.")
            return
        own_sum = sum(
            weight.detach().abs().sum().item() for weight in self.parameters() if not weight.is_meta
        )
        sums = distributed.all_gather([own_sum])
        agree = max(sums) <= min(sums) * (1 + 1e-5)
        require(agree, "The processes hold different weights. Load one model in all.")
        if sharding != "none":
            self.shards = Shards(self.model, self.stacks, self.device, sharding, self.compute_dtype)

    def unsharded(self, device: torch.device | str | None = None) -> Self:
        """Returns this network with whole weights. One process may call it while the others wait at a barrier."""
        if self.shards is None:
            return self
        return self._copy(self.shards.plain_parts(lambda weight: fetched(weight, device or self.device)))

    def meta_copy(self) -> Self:
        """Like `unsharded`, but the sharded weights stay on `meta`, apart from an adapter's."""
        return self if self.shards is None else self._copy(self._meta_parts(self.shards, "cpu"))

    def gathered(self) -> AbstractContextManager[None]:
        """Makes the embeddings and the head whole, for using them."""
        return self.shards.gathered() if self.shards else nullcontext()

    def editing_embeddings(self) -> AbstractContextManager[None]:
        """Allows changes to the embeddings and the head. Every process must make the same change."""
        return self.shards.editing_outside() if self.shards else nullcontext()

    @contextmanager
    def running(self, layers: Forwards) -> Iterator[None]:
        """Sets up a pass through the blocks. Heads stay outside it, because logits in bf16 are off by tenths.

        :param layers: faster forwards for some modules
        """
        forwards = dict(layers)
        if self.activation_checkpointing and torch.is_grad_enabled():
            # Torch's own function: the switch in transformers works only in train mode, where dropout is on.
            for block in self._top(None):
                forwards[block] = functools.partial(_checkpointed, block.forward, layers)
        with (
            self.gathered(),
            forwards_replaced(forwards),
            self.autocast(),
            settings.without_cudnn_attention(),
        ):
            yield

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, self.precision != "fp32")

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Runs in full fp32, so that a small fault stands out when a fast path is compared with the plain one."""
        precision, self.precision = self.precision, "fp32"
        try:
            with (
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
                settings.without_tf32(),
                deferred.noise(self.model, self.device),
            ):
                yield
        finally:
            self.precision = precision

    def in_place_layers(self) -> Forwards:
        """Returns forwards that need less memory in a pass over whole texts."""
        if self.shards:
            return {}
        if self.precision != "fp32":
            return casting.frozen_linears(adapters.replaceable_modules(self.model))
        return in_place_layers(self.model) if self.device.type == "cpu" else {}

    def frozen_copy(self, share: bool = True, as_reference: bool = False) -> Self:
        """Returns a snapshot. With `share`, every weight that is not trained is stored only once.

        :param as_reference: nothing is ever copied into it, so it needs no fp32 masters and no update that is zero
        """
        shared = {id(item): item for item in (self._unchanging() if share else [])}
        parts = self._meta_parts(self.shards, self.device) if self.shards else {}
        duplicate = self._copy(parts | shared).requires_grad_(False)
        if as_reference:
            dtypes.keep_fp32_masters(duplicate.model)
            adapters.skip_zero_updates(duplicate.model)
        if self.shards:
            values = {
                name: weight.detach() if id(weight) in shared else weight.detach().clone()
                for name, weight in self.model.named_parameters(remove_duplicate=False)
            }
            place = self.device, self.shards.kind, self.compute_dtype
            duplicate.shards = Shards(duplicate.model, duplicate.stacks, *place, values)
        return duplicate

    def trainable_copy(self) -> Self:
        """Returns a second network that starts as this one, and trains the same weights."""
        duplicate = self.frozen_copy()
        for name, weight in self.named_parameters():
            duplicate.get_parameter(name).requires_grad_(weight.requires_grad)
        return duplicate

    def plain_model(self, merge: bool = True, dtype: torch.dtype | None = torch.float32) -> PreTrainedModel:
        """Returns the transformers model, with its adapter merged in or left out.

        :param dtype: for its low-precision weights; with None, they stay as they are
        """
        if self._adapted:
            return adapters.without_adapter(self._adapted[0], merge, dtype)
        if self.weights == "fp32" or dtype is None:
            return self.model
        model = light_copy(self.model)
        dtypes.restore_plain(model, dtype)
        return model

    def generation_config(self) -> GenerationConfig:
        """Returns the generation config of an export, which stops where training did."""
        own = self.model.generation_config
        if not self.stop_ids:
            return copy.deepcopy(own)
        return stopping_at(own, self.stop_ids, self.stop_strings, self.tokenizer)

    def check_readable(self, ids: Collection[int], origin: str) -> None:
        """Refuses special tokens that the tokenizer has and the model has no embedding for."""
        if (last := max(ids, default=0)) >= self.embeddings.weight.shape[0]:
            raise InputError(
                f"{origin} holds the token {self.tokenizer.convert_ids_to_tokens(last)!r} (id {last}), which the "
                "model has no embedding for. Leave it out, or call resize_token_embeddings."
            )

    @contextmanager
    def writing_to(self, folder: Path, dtype: torch.dtype | None) -> Iterator[Self]:
        """Yields the network to write to `folder`. Its blocks may be left out, and then follow one by one.

        That is so if it is sharded, or if merging its adapter would take a large second copy.

        :param dtype: that of an export, which has its adapter merged in; None for a checkpoint, which has neither
        """
        blocks = self._top(None)
        merges = self.has_adapter and dtype is not None
        if not self.shards and not (merges and sum(map(count_weights, blocks)) > MAX_MERGED_AT_ONCE):
            yield self
            return
        with emptied(self.stacks):
            shell = self.unsharded("cpu") if self.shards else self.frozen_copy()
        yield shell
        del shell
        add_blocks(self.model, blocks, self.shards, folder, dtype)

    def save_pretrained(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Exports a plain model."""
        with self.writing_to(folder, dtype) as network:
            write_model(network.plain_model(dtype=dtype), folder, self.generation_config(), dtype)
        processor.save_tokenizer(self.tokenizer, folder)

    def save_adapter(self, folder: Path) -> None:
        require(self._adapted, "This model has no adapter to export. Train with `lora`, or export it whole.")
        # Comparing the base with its files takes two copies in fp32, which a large model may have no room for.
        if (self.weights != "fp32" or self.shards) and self.origin and self.origin.is_matched:
            write_adapter(self.meta_copy().adapted, folder)
        else:
            export_adapter(self.unsharded("cpu").adapted, folder)
        write_generation_config(self.generation_config(), folder)
        processor.save_tokenizer(self.tokenizer, folder)

    def matched_origin(self) -> Origin:
        """Returns the files that hold this network's frozen weights, or raises an error that says why none do."""
        if self.origin is None:
            raise InputError("the model was not loaded from a name or a folder")
        if not self.origin.is_matched:
            require(not self.shards, f"a sharded model cannot be compared with {self.origin.name}")
            trained = [name for name, weight in self.model.named_parameters() if weight.requires_grad]
            model = self.plain_model(merge=False, dtype=None)

            def describe(folder: Path) -> None:
                write_configs(model, folder)
                processor.save_settings(processor.settings_of(self.tokenizer), folder)

            self.origin.match(model, trained, describe)
        return self.origin

    def save_as_is(self, folder: Path, adapter_folder: Path | None = None, base: bool = True) -> None:
        """Writes the model for a checkpoint: without its adapter, and with its own stops, not an env's.

        :param base: whether to write the model's weights
        """
        if base:
            with self.writing_to(folder, dtype=None) as network:
                model = network.plain_model(merge=False, dtype=torch.bfloat16)
                write_model(model, folder, self.model.generation_config)
        else:
            write_configs(self.model, folder)
        processor.save_tokenizer(self.tokenizer, folder)
        if self._adapted and adapter_folder:
            write_adapter(self.meta_copy().adapted, adapter_folder)

    def _copy(self, replaced: Mapping[int, object]) -> Self:
        shards = {id(self.shards): None} if self.shards else {}
        return copy.deepcopy(self, {id(self.tokenizer): self.tokenizer, **shards, **replaced})

    def _meta_parts(self, shards: Shards, device: torch.device | str) -> dict[int, object]:
        added = {weight for name, weight in self.named_parameters() if adapters.is_added(name)}

        def value_of(weight: nn.Parameter) -> nn.Parameter:
            return on_meta(weight) if is_sharded(weight) and weight not in added else fetched(weight, device)

        return shards.plain_parts(value_of)

    def _unchanging(self) -> list[object]:
        return [weight for weight in self.parameters() if not weight.requires_grad]

    def _top(self, count: int | None) -> list[nn.Module]:
        if count is None:
            return [block for stack in self.stacks for block in stack]
        blocks = list(self.blocks)
        depth = len(blocks)
        require(1 <= count <= depth, f"trainable_blocks={count}, but the model has {depth} blocks.")
        return blocks[-count:]


def count_weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _checkpointed(forward: Callable[..., Any], layers: Forwards, *args: Any, **kwargs: Any) -> Any:
    def again(*inputs: Any) -> Any:
        # The backward pass must run the same layers and kernels.
        with forwards_replaced(layers), settings.without_cudnn_attention():
            return forward(*inputs, **kwargs)

    return checkpoint(again, *args, use_reentrant=False)


def _largest_list(root: nn.Module) -> nn.ModuleList:
    lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=count_weights)
