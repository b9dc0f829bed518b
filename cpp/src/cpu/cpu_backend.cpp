#include "cpu/cpu_backend.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/library.hpp"
#include "base/text.hpp"
#include "cpu/threads.hpp"
#include "shardstep/error.hpp"

namespace shardstep::cpu {
namespace {

constexpr std::int64_t kHugePage = 2 << 20;

class PassedEvent final : public Event {
 public:
  void record(Stream /*stream*/) override {}
  void record_in_replays(Stream /*stream*/) override {}
  void order_before(Stream /*stream*/) override {}
  bool passed() override { return true; }
  void wait() override {}
};

}  // namespace

Backend::Traits CpuBackend::traits() const { return {kFloat32, 256 << 20, 0, 64 << 20, 8 << 20}; }

Buffer CpuBackend::allocate(std::int64_t bytes) {
  const bool huge = bytes >= 2 * kHugePage;
  const auto size = static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1));
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : 256, size) != 0) {
    throw OutOfMemoryError(cat("cannot allocate ", bytes, " bytes on cpu"));
  }
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  return {data, std::free};
}

std::shared_ptr<Event> CpuBackend::make_event() { return std::make_shared<PassedEvent>(); }

void CpuBackend::clear(void* data, std::int64_t bytes, Stream /*stream*/) {
  parallel_for((bytes + kHugePage - 1) / kHugePage, 1, [&](std::int64_t page) {
    const std::int64_t begin = page * kHugePage;
    std::memset(static_cast<char*>(data) + begin, 0, std::min(kHugePage, bytes - begin));
  });
}

void CpuBackend::transfer(void* to, const void* from, std::int64_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memmove(to, from, bytes);
}

void CpuBackend::copy(const CopyArgs& args, Stream /*stream*/) {
  parallel_for((args.count + kChunkSize - 1) / kChunkSize, 8, [&](std::int64_t chunk) {
    const std::int64_t end = std::min(args.count, (chunk + 1) * kChunkSize);
    for (std::int64_t index = chunk * kChunkSize; index < end; ++index) copy_element(args, index);
  });
}

Backend& backend() {
  static Backend* const instance = new CpuBackend;
  return *instance;
}

void describe(BuildInfo& info) {
  info.cpu_threads = thread_count();
  describe_library(info, "openblas", blas_path);
}

}  // namespace shardstep::cpu
