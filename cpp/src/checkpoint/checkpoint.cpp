// What a checkpoint asks of tensors before it copies them.
#include "shardstep/checkpoint.hpp"

#include <limits>
#include <numeric>

#include "base/checks.hpp"
#include "base/table.hpp"
#include "base/vectorised.hpp"
#include "shardstep/error.hpp"

namespace shardstep::detail {
namespace {

// Without their signs, floats order as their bits do, and NaNs come after the infinity.
template <class Bits>
SHARDSTEP_VECTORISED Flaw worst_of(std::span<const std::byte> elements, Bits infinity) {
  Bits largest = 0;
  for (std::size_t i = 0; i < elements.size() / sizeof(Bits); ++i) {
    Bits bits;
    std::memcpy(&bits, &elements[i * sizeof bits], sizeof bits);
    largest = std::max(largest, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
  }
  if (largest < infinity) return Flaw::kNone;
  return largest == infinity ? Flaw::kInfinity : Flaw::kNaN;
}

}  // namespace

void settle(std::string_view call, const std::string& name, const Tensor& tensor, Stream stream) {
  check_memory({call, "tensor", &name}, tensor.view());
  check_whole_bytes({call, "tensor", &name}, tensor.dtype());
  tensor.order_before(stream);
  backend_for(tensor.device()).synchronize(stream);
}

std::vector<std::uint64_t> digests(std::span<const std::pair<Tensor, std::int64_t>> tensors) {
  constexpr std::int64_t kMostParts = 2048;
  std::vector<DigestArgs> jobs;
  std::int64_t parts = 0;
  Device gpu = Device::cpu();
  for (const auto& [tensor, count] : tensors) {
    if (count < 0 || count > tensor.size()) throw ValueError("a digest is longer than its tensor");
    const std::int64_t part_size = std::max<std::int64_t>(kChunkSize, count / kMostParts);
    parts +=
        jobs.emplace_back(View{}, count, tensor.dtype().bytes(), part_size, nullptr).part_count();
    if (tensor.device().is_cuda()) gpu = tensor.device();
  }
  const Buffer memory = backend_for(gpu).allocate_shared(bytes_of<std::uint64_t>(parts));
  auto* next = static_cast<std::uint64_t*>(memory.get());
  std::vector<OwnedView> views;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Tensor& tensor = tensors[i].first;
    jobs[i].view = views.emplace_back(tensor.view(), Stream{}).get();
    jobs[i].parts = std::exchange(next, next + jobs[i].part_count());
    backend_for(tensor.device()).digest(jobs[i], {});
  }
  std::vector<std::uint64_t> sums;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    backend_for(tensors[i].first.device()).synchronize({});
    sums.push_back(std::reduce(jobs[i].parts, jobs[i].parts + jobs[i].part_count()));
  }
  return sums;
}

Flaw worst_flaw(DType dtype, std::span<const std::byte> elements) {
  if (dtype == kFloat64) return worst_of(elements, std::int64_t{0x7FF} << 52U);
  if (dtype == kFloat32) return worst_of<std::int32_t>(elements, kInfinityBits);
  if (dtype == kBFloat16) return worst_of<std::int16_t>(elements, 0x7F80);
  if (dtype == kFloat16) return worst_of<std::int16_t>(elements, 0x7C00);
  return Flaw::kNone;
}

}  // namespace shardstep::detail
