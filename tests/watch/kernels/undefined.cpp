// An operator with an undefined tensor among its results, as a backward often has.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

TORCH_LIBRARY(demo, library) {
  library.def("backward(Tensor gradient) -> Tensor[]");
  library.impl("backward", c10::DispatchKey::CUDA, [](const at::Tensor& gradient) {
    return std::vector{gradient, at::Tensor()};
  });
}
