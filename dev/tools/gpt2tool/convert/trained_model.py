"""What an export is made from: a model file, with its base if it holds adapters, and its tokenizer."""

from dataclasses import replace
from pathlib import Path

from gpt2tool.convert import adapters, llama
from gpt2tool.convert.base_model import find_base
from gpt2tool.convert.tensors import Tensor, tensors_of, within_context
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.formats.model_file import ModelFile
from gpt2tool.formats.state_file import verify_model, was_tuned_on_masked_shards
from gpt2tool.tokenizer import locate
from gpt2tool.tokenizer.bpe import BYTE_TOKENS, Tokenizer


class TrainedModel:
    def __init__(self, file: ModelFile, base: Path | None, tokenizer: str | None) -> None:
        """`base` and `tokenizer` are the flags of those names."""
        _require_known_maths(file)
        wanted = file.description.base if file.description else None
        if base and not wanted:
            raise UsageError(f"--base is for adapters, and '{file.path}' is a whole model; leave it out")
        self.file = file
        self.shape = replace(file.shape.without_adapters(), maxT=file.traits.length(file.shape))
        self.base = find_base(file, wanted, base) if wanted else None
        self.tokenizer = locate.load_tokenizer(tokenizer) if tokenizer else self._own_tokenizer()
        if self.tokenizer:
            locate.check_fits_model(self.tokenizer, self.shape.V)
        verify_model(file)
        self.marks_prompts = file.traits.marks_prompts or was_tuned_on_masked_shards(file.path)

    def tensors(self) -> list[Tensor]:
        """Of the whole model, with any adapters merged."""
        return within_context(adapters.merged(self.file, self.base) if self.base else tensors_of(self.file), self.shape)

    def _own_tokenizer(self) -> Tokenizer | None:
        vocabulary, beside = self.shape.V, locate.tokenizer_in(self.file.path.parent)
        if self.base and not beside:
            beside = locate.tokenizer_in(self.base.folder)
        # A byte-level model often lies beside GPT-2's tokenizer, which is too large to be its own.
        if vocabulary == len(BYTE_TOKENS) and not (beside and beside.size <= vocabulary):
            return Tokenizer.of_bytes()
        if not beside and vocabulary in locate.GPT2_MODEL_VOCABULARIES:
            return locate.gpt2_tokenizer()
        return beside


def _require_known_maths(file: ModelFile) -> None:
    if file.description and file.description.variant:
        raise ToolError(
            f"'{file.path}' is the variant '{file.description.variant}' of {file.shape.family}, which no other "
            "program computes; use it with the trainer that wrote it"
        )
    if file.shape.family not in ("gpt2", *llama.FAMILIES):
        raise ToolError(f"'{file.path}' is a {file.shape.family} model, which this release of gpt2tool does not know")
