#include <algorithm>
#include <numeric>

#include "base/checks.hpp"
#include "base/layout.hpp"
#include "comm/handshake.hpp"
#include "comm/link.hpp"
#include "comm/traffic.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

Flat as_bytes(const Flat& flat) { return {flat.data, flat.bytes(), kUInt8, flat.device}; }

void check_reducible(std::string_view call, DType dtype) {
  check_dtype({call, "the tensor"}, dtype,
              {kFloat32, kBFloat16, kFloat16, kFloat64, kInt64, kInt32, kInt8, kUInt8});
}

// `whole` holds one `part` for each rank.
void check_parts(std::string_view call, const Flat& whole, const Flat& part, int world_size) {
  if (whole.dtype != part.dtype) {
    throw TypeError(cat(call, ": the tensors have dtypes ", to_string(whole.dtype), " and ",
                        to_string(part.dtype), ", expected one"));
  }
  if (whole.device != part.device) {
    throw ValueError(cat(call, ": the tensors are on ", to_string(whole.device), " and ",
                         to_string(part.device), ", expected one device"));
  }
  if (whole.count != part.count * world_size) {
    throw ValueError(cat(call, ": the whole has ", whole.count, " elements, expected ", world_size,
                         " times the part's ", part.count));
  }
}

}  // namespace

Flat flat_of(std::string_view what, const TensorView& tensor, bool written) {
  const std::size_t colon = what.find(": ");
  check_memory({what.substr(0, colon),
                colon == std::string_view::npos ? "the tensor" : what.substr(colon + 2)},
               tensor);
  if (!is_row_major(tensor))
    throw ValueError(
        cat(what, " has strides ", shape_text(tensor.strides), ", expected a contiguous tensor"));
  if (written && tensor.read_only)
    throw ValueError(cat(what, " is read-only, expected writable memory"));
  return {tensor.data, tensor.size(), tensor.dtype, tensor.device};
}

Communicator::Communicator(std::shared_ptr<Transport> transport)
    : level_(std::make_shared<Level>()) {
  if (!transport) throw ValueError("Communicator: the transport is null");
  level_->link = std::make_shared<Link>();
  level_->link->transport = std::move(transport);
}

Transport& Communicator::transport() const { return *level_->link->transport; }

Transport& Communicator::usable(std::string_view call, Device device) const {
  check();
  if (level_->link->closed) throw CommunicationError(cat(call, ": the communicator is closed"));
  if (!transport().reaches(device)) {
    throw ValueError(cat(call, ": the tensors are on ", to_string(device), ", expected ",
                         to_string(this->device()), " like the communicator"));
  }
  return transport();
}

void Communicator::count(std::int64_t message_bytes, std::int64_t bytes_sent) const {
  const std::scoped_lock lock(level_->link->stats_mutex);
  for (Level* level = level_.get(); level != nullptr; level = level->inner.get()) {
    ++level->stats.calls;
    level->stats.bytes_sent += bytes_sent;
    level->stats.max_message_bytes = std::max(level->stats.max_message_bytes, message_bytes);
  }
}

Communicator::Stats Communicator::stats() const {
  const std::scoped_lock lock(level_->link->stats_mutex);
  return level_->stats;
}

Communicator Communicator::bounded(std::int64_t max_chunk_bytes) const {
  if (max_chunk_bytes < 1)
    throw ValueError(cat("bounded: max_chunk_bytes is ", max_chunk_bytes, ", expected at least 1"));
  Communicator outer = *this;
  const std::int64_t limit =
      std::min(max_chunk_bytes, level_->max_chunk_bytes.value_or(max_chunk_bytes));
  outer.level_ = std::make_shared<Level>(Level{level_->link, level_, limit, {}});
  return outer;
}

std::optional<std::int64_t> Communicator::max_chunk_bytes() const {
  return level_->max_chunk_bytes;
}

void Communicator::all_reduce(const Flat& data, Reduction reduction, Stream stream) const {
  check_reducible("all_reduce", data.dtype);
  Transport& link = usable("all_reduce", data.device);
  if (data.count == 0) return;
  link.all_reduce(data, reduction, stream);
  count(data.bytes(), Traffic::all_reduce(data.bytes(), world_size()).bytes_sent);
}

void Communicator::reduce_scatter(const Flat& full, const Flat& out, Stream stream) const {
  check_reducible("reduce_scatter", full.dtype);
  check_parts("reduce_scatter", full, out, world_size());
  Transport& link = usable("reduce_scatter", full.device);
  if (full.count == 0) return;
  link.reduce_scatter(full, out, stream);
  count(full.bytes(), Traffic::parts(out.bytes(), world_size()).bytes_sent);
}

void Communicator::all_gather(const Flat& local, const Flat& out, Stream stream) const {
  check_parts("all_gather", out, local, world_size());
  Transport& link = usable("all_gather", out.device);
  if (out.count == 0) return;
  link.all_gather(as_bytes(local), as_bytes(out), stream);
  count(out.bytes(), Traffic::parts(local.bytes(), world_size()).bytes_sent);
}

void Communicator::all_to_all(const Flat& send, std::span<const std::int64_t> sent,
                              const Flat& receive, std::span<const std::int64_t> received,
                              Stream stream) const {
  const auto check_sizes = [&](const Flat& flat, std::span<const std::int64_t> sizes) {
    if (std::ssize(sizes) != world_size() || std::ranges::min(sizes) < 0 ||
        std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) != flat.bytes()) {
      throw ValueError(cat("all_to_all: the sizes are ", shape_text(sizes), ", expected ",
                           world_size(), " that add up to ", flat.bytes()));
    }
  };
  check_sizes(send, sent);
  check_sizes(receive, received);
  usable("all_to_all", send.device)
      .all_to_all(as_bytes(send), sent, as_bytes(receive), received, stream);
  count(std::ranges::max(sent), send.bytes() - sent[rank()]);
}

void Communicator::refuse(std::string_view problem, Stream stream) const {
  Handshake(*this, "", stream).refuse(problem);
}

void Communicator::close() const {
  if (!level_->link->closed.exchange(true)) transport().close();
}

Communicator nccl_communicator(const std::string& unique_id, int rank, int world_size,
                               Device device, double timeout) {
  if (world_size < 1 || rank < 0 || rank >= world_size) {
    throw ValueError(cat("NcclCommunicator: rank is ", rank, " and world_size ", world_size,
                         ", expected 0 <= rank < world_size"));
  }
  if (!device.is_cuda())
    throw ValueError("NcclCommunicator: device is cpu, expected a CUDA device");
  if (!(timeout > 0))
    throw ValueError(
        cat("NcclCommunicator: timeout is ", timeout, ", expected a positive number of seconds"));
  if (unique_id.size() != 128) {
    throw ValueError(cat("NcclCommunicator: the id has ", unique_id.size(),
                         " bytes, expected the 128 of nccl_unique_id()"));
  }
  return Communicator(cuda::nccl_transport({unique_id, rank, world_size, device, timeout}));
}

std::string nccl_unique_id() { return cuda::nccl_unique_id(); }

}  // namespace shardstep
