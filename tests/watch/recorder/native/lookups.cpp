// An extension that indexes on torch's worker threads.
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>

#include <atomic>

extern "C" [[gnu::visibility("default")]] int64_t sum_of_lookups(int64_t count) {
  const at::Tensor table = at::arange(count);
  std::atomic<int64_t> sum = 0;
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    sum += table.index_select(0, at::arange(begin, end)).sum().item<int64_t>();
  });
  return sum;
}
