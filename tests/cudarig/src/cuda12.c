// The names under which CUDA 12 builds of torch call three of the runtime's functions.
int cudaGetDeviceProperties(void *out, int index);
int cudaStreamGetCaptureInfo(void *stream, void *status);
int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                     unsigned long long flags, void *result);

int cudaGetDeviceProperties_v2(void *out, int index) { return cudaGetDeviceProperties(out, index); }

int cudaStreamGetCaptureInfo_v2(void *stream, void *status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

int cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags, void *result) {
  return cudaGetDriverEntryPointByVersion(name, out, 12000, flags, result);
}
