"""What the assertion lines and error texts of a log mean."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Meaning:
    """What an assertion means, if `pattern` is found in `<file> <kernel> <condition>`."""

    pattern: str
    operators: str
    requires: str


_INDEX = "every index from 0 to the size of the indexed dimension minus 1"
_WRAPS = "every index from -n to n - 1, where n is the size of the indexed dimension"
_SAMPLING = "torch.multinomial, Categorical.sample, or sampling in generate()"

# fmt: off
MEANINGS = (
    Meaning(r"srcIndex < srcSelectDimSize", "nn.Embedding (embedding) or index_select",
            "every index from 0 to the number of rows minus 1"),
    Meaning(r"vectorized gather kernel", "nn.Embedding (embedding), index_select, gather or x[indices]", _INDEX),
    Meaning(r"embedding_renorm_", "nn.Embedding with max_norm", "every index below the number of rows"),
    Meaning(r"EmbeddingBag|has_invalid_index|end >= begin", "nn.EmbeddingBag (embedding_bag)",
            "every index from 0 to the number of rows minus 1, and offsets that never decrease"),
    Meaning(r"index_select\(\): index out", "index_select on a sparse tensor", _WRAPS),
    Meaning(r"dstIndex < dstAddDimSize", "index_add, index_reduce, or the backward of index_select", _INDEX),
    Meaning(r"index_copy_\(\)|dstCopyDimSize", "index_copy, as in a static key-value cache", _INDEX),
    Meaning(r"idx >= -self_dim_size", "index_fill", _WRAPS),
    Meaning(r"cuda_take_put_kernel", "take or put_", "every index from -numel to numel - 1"),
    Meaning(r"scatter add", "scatter_add, or the backward of gather", _INDEX),
    Meaning(r"idx_dim >= 0|indexValue >= 0", "gather, scatter, one_hot, or index_select and embedding",
            f"{_INDEX}; a label of -100 fails too"),
    Meaning(r"-sizes\[i\]", "x[indices] (index) or x[indices] = values (index_put)", _WRAPS),
    Meaning(r"totalElements <= srcSize", "masked_scatter, as for image features in a multimodal model",
            "no more true values in the mask than the source has elements"),
    Meaning(r"cumsum_ptr|repeat >= 0", "repeat_interleave", "repeats of 0 or more that sum to output_size"),
    Meaning(r"outputImageSize", "MaxUnpool (max_unpool2d, max_unpool3d)", "every index inside the output"),
    Meaning(r"n_classes", "cross_entropy or nll_loss",
            "every target from 0 to the number of classes minus 1, or equal to ignore_index"),
    Meaning(r"target_val >= zero", "binary_cross_entropy (nn.BCELoss)", "every target from 0 to 1; NaN fails"),
    Meaning(r"input_val >= zero|BCECriterion|input >= 0\.", "binary_cross_entropy (nn.BCELoss)",
            "every input from 0 to 1; NaN fails, and is the usual cause after a sigmoid"),
    Meaning(r"target_k >= 0", "multi_margin_loss", "every target from 0 to the number of classes minus 1"),
    Meaning(r"probability tensor|multinomial|Multinomial|cumdist|THCTensorRandom", _SAMPLING,
            "finite probabilities of 0 or more, and no row that sums to 0; NaN is the usual cause"),
    Meaning(r"0 <= p\d && p\d <= 1", "bernoulli", "every probability from 0 to 1; NaN fails"),
    Meaning(r"Poisson rate", "poisson", "every rate 0 or more; NaN fails"),
    Meaning(r"std >= 0", "torch.normal or Normal.sample", "every std 0 or more; NaN fails"),
    Meaning(r"lengths_data", "segment_reduce", "lengths of 0 or more"),
    Meaning(r"GroupMM|gemm dimension|less than tensor size|delta % align", "_grouped_mm, as in a mixture of experts",
            "offsets that never decrease, lie within the tensor, and for some layouts are aligned"),
    Meaning(r"ValidateCompressedIndices|cond && message", "sparse_csr_tensor and its kin",
            "indices that keep the compressed format's invariants"),
    Meaning(r"FractionalMaxPool", "the backward of FractionalMaxPool", "saved indices inside the input"),
    Meaning(r"NanCheck|checkForNaN|!isnan\(", "a collective under TORCH_NCCL_NAN_CHECK=1", "no NaN in what is sent"),
    Meaning(r"index out of bounds: .*(tmp|<)", "an index or embedding lookup under torch.compile",
            "every index within the bounds that the text gives"),
    Meaning(r"input\[0\] != 0", f"torch._assert_async without its message, as on Windows: usually {_SAMPLING}",
            "a true condition; for sampling, finite probabilities of 0 or more, and NaN is the usual cause"),
    Meaning(r"_assert_async|TensorCompare", "torch._assert_async, which index_put with accumulate=True also uses",
            "a true condition; for index_put, every index in range"),
    Meaning(r"Reduce\.cuh|TensorTopK|Sorting|SortUtils|CUDALoops|DynamicCast|layer_norm|Depthwise|Loss.* (input_)?index >= 0",
            "torch's own internal checks", "nothing of yours: suspect a torch bug, a race or corrupted memory"),
)

# After these errors the context is dead. They go by their texts and their old numbers.
FAULTS = {
    "device-side assert triggered": r"device-side assert triggered|cudaErrorAssert|runtime error \((59|710)\)|Cuda failure 710",
    "an illegal memory access": r"illegal memory access|runtime error \((77|700)\)|MEMORY_FAULT|Memory access fault by GPU",
    "a misaligned address": r"(CUDA|HIP)\]?( error)?: misaligned address",
    "an illegal instruction": r"an illegal instruction was encountered",
    "a launch that timed out": r"the launch timed out and was terminated",
    "a launch failure (on ROCm, that is a device-side assert)": r"unspecified launch failure|HSA_STATUS_ERROR_EXCEPTION",
    "another fatal device error": r"hardware stack error|invalid program counter|uncorrectable (ECC|NVLink) error",
}
# A dead context can look like these. Each has innocent causes too.
DISGUISES = re.compile(
    r"CUBLAS_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|ALLOC_FAILED|INTERNAL_ERROR)"
    r"|CUDNN_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|MAPPING_ERROR|INTERNAL_ERROR)"
    r"|unable to find an engine to execute this computation|failed to synchronize|failed on (1st|2nd) step"
    r"|watchdog thread terminated with exception: CUDA error|Triton Error \[(CUDA|HIP)\](?!: out of memory)"
    r"|Unable to get repr for <class 'torch[\w.]*'>|<unprintable Tensor object>|EngineDeadError"
)
# fmt: on


def loosely(pattern: str) -> str:
    """The pattern, made to fit a text that has lost a space where its line was broken."""
    return pattern.replace(" ", " ?")


def meaning_of(text: str) -> Meaning | None:
    return next(
        (meaning for meaning in MEANINGS if re.search(loosely(meaning.pattern), text)), None
    )
