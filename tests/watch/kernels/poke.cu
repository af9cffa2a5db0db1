// Device code that torch knows nothing of, as in a pybind extension.
#include <cassert>

__global__ void poke_kernel(float* out, const long* at) {
  assert(at[threadIdx.x] >= 0);
  out[at[threadIdx.x]] = 1;
}

extern "C" void poke(float* out, const long* at, int count) { poke_kernel<<<1, count>>>(out, at); }
