#include "runtime/cuda_backend.hpp"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cuda {
namespace {

// The runtime cannot leave a thread without a context, and to put device 0 back would create one
// there, at a cost of hundreds of megabytes for every process that works on another device.
struct Driver {
  static const Driver& get() {
    static const Driver* const driver = new Driver;
    return *driver;
  }

  Library library{"cuda", {"libcuda.so.1"}, "install the NVIDIA driver"};
  int (*get_context)(void**) = library.get<int(void**)>("cuCtxGetCurrent");
  int (*set_context)(void*) = library.get<int(void*)>("cuCtxSetCurrent");
};

// For destructors: at exit, or in a forked child, CUDA is already gone.
template <class Handle>
void release(int index, cudaError_t (*free)(Handle), Handle handle) noexcept {
  try {
    const DeviceScope scope(index);
    check(free(handle), "releasing a resource");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

cudaError_t unregister_when_idle(void* data) {
  cudaDeviceSynchronize();
  return cudaHostUnregister(data);
}

// For the current device.
bool is_being_captured(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(native(stream), &status), "looking at the stream");
  return status != cudaStreamCaptureStatusNone;
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int index) : index_(index) {
    const DeviceScope scope(index_);
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
  }
  ~CudaEvent() override { release(index_, cudaEventDestroy, event_); }

  void record(Stream stream) override {
    const DeviceScope scope(index_);
    check(cudaEventRecord(event_, native(stream)), "recording an event");
    captured_ = is_being_captured(stream);
  }

  void record_in_replays(Stream stream) override {
    const DeviceScope scope(index_);
    check(cudaEventRecordWithFlags(event_, native(stream), cudaEventRecordExternal),
          "capturing an event");
  }

  void order_before(Stream stream) override {
    const DeviceScope scope(index_);
    if (!captured_ && is_being_captured(stream)) return wait();
    check(cudaStreamWaitEvent(native(stream), event_, 0), "ordering two streams");
  }

  bool passed() override {
    const DeviceScope scope(index_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status, "running queued work");
    return status == cudaSuccess;
  }

  void wait() override {
    const DeviceScope scope(index_);
    check(cudaEventSynchronize(event_), "running queued work");
  }

 private:
  int index_;
  cudaEvent_t event_ = nullptr;
  std::atomic<bool> captured_ = false;  // It stands for a place in a graph, and not for work.
};

int device_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for a GPU");
  return count;
}

}  // namespace

const Library& driver() { return Driver::get().library; }

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string message = cat("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemoryError(message);
  const bool old_driver = status == cudaErrorUnsupportedPtxVersion;
  if (old_driver || status == cudaErrorNoKernelImageForDevice) {
    throw Error(cat(message, "; this build is for architectures ", SHARDSTEP_CUDA_ARCHITECTURES,
                    ", so reinstall it here with SHARDSTEP_CUDA_ARCHITECTURES=native",
                    old_driver ? cat(", or update the driver to one for CUDA ", major_version(),
                                     ".", CUDART_VERSION % 1000 / 10)
                               : ""));
  }
  throw Error(message);
}

DeviceScope::DeviceScope(int index) {
  // The device that this thread last selected, and its context.
  thread_local std::pair<int, void*> selected{-1, nullptr};
  Driver::get().get_context(&previous_);
  if (selected != std::pair{index, previous_}) {
    selected.first = -1;
    check(cudaSetDevice(index), "selecting a device");
    Driver::get().get_context(&selected.second);
    selected.first = index;
    switched_ = true;
  }
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

DeviceScope::~DeviceScope() {
  cudaThreadExchangeStreamCaptureMode(&mode_);
  if (switched_) Driver::get().set_context(previous_);
}

// With the workspace and the tables, Muon's scratch stays under 2 GiB.
Backend::Traits CudaBackend::traits() const {
  return {kFloat16, 1920 << 20, 32 << 20, 512 << 20, 480 << 20};
}

Buffer CudaBackend::allocate(std::int64_t bytes) {
  if (bytes == 0) return {};
  const DeviceScope scope(index_);
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), cat("allocating ", bytes, " bytes on cuda:", index_));
  return {data, [index = index_](void* held) { release(index, cudaFree, held); }};
}

Buffer CudaBackend::allocate_shared(std::int64_t bytes) {
  const DeviceScope scope(index_);
  void* data = nullptr;
  check(cudaHostAlloc(&data, std::max<std::int64_t>(bytes, 1),
                      cudaHostAllocMapped | cudaHostAllocPortable),
        cat("allocating ", bytes, " bytes of pinned memory"));
  return {data, [index = index_](void* held) { release(index, cudaFreeHost, held); }};
}

Buffer CudaBackend::pin(void* data, std::int64_t bytes) {
  const DeviceScope scope(index_);
  check(cudaHostRegister(data, bytes, cudaHostRegisterPortable), cat("pinning ", bytes, " bytes"));
  return {data, [index = index_](void* held) { release(index, cudaHostUnregister, held); }};
}

Buffer CudaBackend::reach(void* data, std::int64_t bytes) {
  const DeviceScope scope(index_);
  int same_address = 0;
  check(cudaDeviceGetAttribute(&same_address, cudaDevAttrCanUseHostPointerForRegisteredMem, index_),
        "looking at a GPU");
  if (same_address == 0) throw Error("this GPU does not reach pinned memory at the host's address");
  check(cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
        cat("pinning ", bytes, " bytes"));
  return {data, [index = index_](void* held) { release(index, unregister_when_idle, held); }};
}

Buffer CudaBackend::apart_from_captures(const std::function<Buffer()>& allocate) {
  const DeviceScope scope(index_);
  return allocate();
}

std::shared_ptr<Event> CudaBackend::make_event() { return std::make_shared<CudaEvent>(index_); }

std::shared_ptr<void> CudaBackend::make_stream() {
  const DeviceScope scope(index_);
  int first = 0;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &first), "looking at a GPU");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, first), "creating a stream");
  return {stream, [index = index_](cudaStream_t held) { release(index, cudaStreamDestroy, held); }};
}

void CudaBackend::synchronize(Stream stream) {
  const DeviceScope scope(index_);
  check(cudaStreamSynchronize(native(stream)), "running queued work");
}

bool CudaBackend::capturing(Stream stream) {
  const DeviceScope scope(index_);
  return is_being_captured(stream);
}

void CudaBackend::clear(void* data, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const DeviceScope scope(index_);
  check(cudaMemsetAsync(data, 0, bytes, native(stream)), "clearing memory");
}

void CudaBackend::transfer(void* to, const void* from, std::int64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const DeviceScope scope(index_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copying memory");
}

void CudaBackend::launch_erased(const void* kernel, std::int64_t blocks, void* args,
                                Stream stream) const {
  if (blocks == 0) return;
  if (blocks > INT32_MAX)
    throw Error(cat("a kernel needs ", blocks, " blocks, and CUDA launches at most 2^31 - 1"));
  const DeviceScope scope(index_);
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads), &args, 0,
                         native(stream)),
        "launching a kernel");
}

Backend& backend(int index) {
  static std::mutex mutex;
  static auto* const backends = new std::map<int, CudaBackend>;
  const std::scoped_lock lock(mutex);
  if (!backends->contains(index) && (index < 0 || index >= device_count())) {
    throw ValueError(
        cat("there is no device cuda:", index, "; this process sees ", device_count()));
  }
  return backends->try_emplace(index, index).first->second;
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "looking for a GPU");
  return index;
}

void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }

int major_version() { return CUDART_VERSION / 1000; }

void describe(BuildInfo& info) {
  info.cuda_version = CUDART_VERSION;
  info.cuda_architectures = SHARDSTEP_CUDA_ARCHITECTURES;
  describe_library(info, "cublasLt", blas_path);
  describe_library(info, "nccl", nccl_path);
  try {
    for (int index = 0; index < device_count(); ++index) {
      cudaDeviceProp card{};
      check(cudaGetDeviceProperties(&card, index), "looking at a GPU");
      info.gpus.push_back(
          {card.name, card.major, card.minor, static_cast<std::int64_t>(card.totalGlobalMem)});
    }
  } catch (const Error& error) {
    info.gpu_problem = error.what();
  }
}

}  // namespace shardstep::cuda
