"""A model's sizes and tensors, as llama.cpp names and orders them."""

from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from gpt2tool.console import progress_of
from gpt2tool.convert import llama
from gpt2tool.convert.tensors import Tensor, is_transposed
from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import Shape, Weights, convert_finite

ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
PRECISIONS = {
    "f32": (Kind.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Kind.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
LARGEST_F16 = float(np.finfo(np.float16).max)
LARGEST = {Kind.F16: LARGEST_F16, Kind.Q8_0: 127 * LARGEST_F16}  # A block of Q8_0 has its scale in F16.


def architecture_of(shape: Shape) -> str:
    if shape.family.startswith("qwen"):
        lacking = [f"the setting {key}" for key in ("bias", "mlpbias", "span") if shape.settings.get(key)]
        if shape.family == "qwen2" and shape.H * shape.head_size != shape.C:
            lacking.append(f"{shape.H} heads of {shape.head_size} in {shape.C} channels")
        if lacking:
            raise ToolError(f"llama.cpp has no {shape.family} model with {lacking[0]}; export it without --gguf")
    return gguf.MODEL_ARCH_NAMES[ARCHITECTURES[shape.family]]


def write_model(writer: gguf.GGUFWriter, shape: Shape, tensors: list[Tensor], precision: str) -> None:
    """Writes the file, with the keys that `writer` has so far. One tensor is in memory at a time."""
    wanted, file_type = PRECISIONS[precision]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, shape)
    names = gguf.get_tensor_name_map(ARCHITECTURES[shape.family], shape.L)
    tensors = [_converted(shape, tensor, names) for tensor in tensors]
    if shape.settings.get("span"):
        divisors = llama.rope_divisors(shape)
        tensors.append(Tensor("rope_freqs.weight", divisors.shape, lambda: divisors, "the scaling of RoPE"))
    kinds = [_kind_of(tensor, wanted) for tensor in tensors]
    for tensor, kind in zip(tensors, kinds, strict=True):
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(tensor.name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with progress_of(precision, sum(tensor.size for tensor in tensors) * 4) as progress:
        for tensor, kind in zip(tensors, kinds, strict=True):
            values = np.ascontiguousarray(convert_finite(tensor.read(), "fp32", tensor.place))
            if (largest := max(values.max(), -values.min())) > LARGEST.get(kind, np.inf):
                raise ToolError(f"{tensor.place} reaches {largest:g}, which {precision} cannot hold; use --gguf bf16")
            writer.write_tensor_data(gguf.quantize(values, kind))
            progress.advance(values.nbytes)


def _add_sizes(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.L)
    writer.add_context_length(shape.maxT)
    writer.add_embedding_length(shape.C)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.H)
    writer.add_vocab_size(shape.V)
    if shape.family == "gpt2":
        writer.add_layer_norm_eps(1e-5)
        return
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(llama.epsilon_of(shape))
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(llama.theta_of(shape))
    if (scaling := llama.rope_scaling(shape)) and scaling["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling["factor"])


def _converted(shape: Shape, tensor: Tensor, names: gguf.TensorNameMap) -> Tensor:
    name = names.get_name(tensor.name, (".weight", ".bias"))
    if name is None:
        raise ToolError(f"llama.cpp has no place for {tensor.place}; export it without --gguf")
    if is_transposed(shape, tensor):
        return Tensor(name, tensor.shape[::-1], lambda: tensor.read().T, tensor.place)
    if ARCHITECTURES[shape.family] == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("attn_q", "attn_k"):
        return replace(tensor, name=name, read=lambda: _interleaved(tensor.read(), shape.head_size))
    return replace(tensor, name=name)


def _interleaved(values: Weights, head_size: int) -> Weights:
    """In its llama architecture alone, llama.cpp turns neighbours, where transformers turns a head's two halves."""
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _kind_of(tensor: Tensor, wanted: Kind) -> Kind:
    if len(tensor.shape) == 1 or tensor.name == "position_embd.weight":
        return Kind.F32  # llama.cpp takes these in no other type.
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if tensor.shape[-1] % block_size else wanted
