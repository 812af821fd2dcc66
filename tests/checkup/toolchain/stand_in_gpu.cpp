// Preloaded into MIOpenDriver, this answers for a GPU named by $GFX, so that the real MIOpen chooses and compiles
// its kernels. Memory is the host's, and no kernel is run. Each compile's options and code's hash are printed.
#include <dlfcn.h>
#include <malloc.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

static int lanes() { return getenv("GFX")[3] == '9' ? 64 : 32; }

extern "C" {
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {};
  strcpy(properties->gcnArchName, getenv("GFX"));
  properties->warpSize = lanes();
  properties->multiProcessorCount = 16;
  return hipSuccess;
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t name, int) {
  *value = name == hipDeviceAttributeWarpSize ? lanes() : name == hipDeviceAttributeMultiprocessorCount ? 16 : 65536;
  return hipSuccess;
}
hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = 0, hipSuccess; }
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) { return *bytes = 1ul << 34, hipSuccess; }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1ul << 34, hipSuccess; }
hipError_t hipMalloc(void** memory, size_t bytes) { return *memory = calloc(bytes + 1, 1), hipSuccess; }
hipError_t hipMemPtrGetInfo(void* memory, size_t* bytes) { return *bytes = malloc_usable_size(memory), hipSuccess; }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t, hipEvent_t) { return *ms = 1, hipSuccess; }

// hipRTC would ask the real runtime for the target.
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char* const* given) {
  std::vector<const char*> options(given, given + count);
  const std::string target = std::string("--offload-arch=") + getenv("GFX");
  options.push_back(target.c_str());
  options.push_back("-fuse-cuid=none");  // else a hash of the options is in the code
  printf("compiling with");
  for (const char* option : options) printf(" %s", option);
  puts("");
  auto real = reinterpret_cast<decltype(&hiprtcCompileProgram)>(dlsym(RTLD_NEXT, "hiprtcCompileProgram"));
  if (const hiprtcResult failure = real(program, options.size(), options.data())) return failure;
  size_t size;
  hiprtcGetCodeSize(program, &size);
  std::string code(size, 0);
  hiprtcGetCode(program, code.data());
  printf("code object %zx\n", std::hash<std::string>()(code));
  fflush(stdout);
  return HIPRTC_SUCCESS;
}

#define SUCCEEDS(name) \
  int name##_stand_in() asm(#name); \
  int name##_stand_in() { return 0; }
SUCCEEDS(hipInit) SUCCEEDS(hipSetDevice) SUCCEEDS(hipDeviceSynchronize) SUCCEEDS(hipFree)
SUCCEEDS(hipMemcpy) SUCCEEDS(hipMemcpyWithStream) SUCCEEDS(hipMemsetAsync)
SUCCEEDS(hipStreamCreate) SUCCEEDS(hipStreamSynchronize) SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipEventCreate) SUCCEEDS(hipEventRecord) SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipModuleLoadData) SUCCEEDS(hipModuleGetFunction) SUCCEEDS(hipModuleUnload) SUCCEEDS(hipExtModuleLaunchKernel)
SUCCEEDS(rocblas_create_handle) SUCCEEDS(rocblas_set_stream) SUCCEEDS(rocblas_destroy_handle)
}
