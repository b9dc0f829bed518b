#include "shardstep/shard.hpp"

#include <algorithm>

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "comm/handshake.hpp"
#include "sharding/region.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

Shard Shard::box(Tensor local, Shape shape, Shape offset) {
  Part part{std::move(shape), 0, local.size(), Box{std::move(offset), local.shape()}};
  check_part({"Shard.box", "local"}, part);
  return {std::move(local), std::move(part)};
}

FlatLayout::FlatLayout(Shape shape, int world_size)
    : shape_(std::move(shape)),
      size_(checked_size({"FlatLayout", "the tensor"}, shape_)),
      world_size_(world_size) {
  if (world_size < 1)
    throw ValueError(cat("FlatLayout: world_size is ", world_size, ", expected at least 1"));
}

std::pair<std::int64_t, std::int64_t> FlatLayout::range(int rank) const {
  if (rank < 0 || rank >= world_size_)
    throw ValueError(cat("FlatLayout: rank is ", rank, ", expected 0 to ", world_size_ - 1));
  return {std::min(rank * slots(), size_), std::min((rank + 1) * slots(), size_)};
}

Shard FlatLayout::blank(int rank, const Tensor& like, Stream stream) const {
  const auto [start, stop] = range(rank);
  return {Tensor::zeros({slots()}, like.dtype(), like.device(), stream), {shape_, start, stop}};
}

Shard FlatLayout::partition(const Tensor& full, int rank, Stream stream) const {
  check_memory({"partition", "full"}, full.view());
  check_shape({"partition", "full"}, full.view(), shape_);
  Shard shard = blank(rank, full, stream);
  copy_interval(shard.local, 0, full, {shard.part.start, shard.part.stop}, stream);
  return shard;
}

Tensor FlatLayout::gather(const Tensor& local, const Communicator& comm, Stream stream) const {
  const Handshake handshake(comm, "gather", stream);
  const auto padded = handshake.attempt([&] {
    if (comm.world_size() != world_size_) {
      throw ValueError(cat("gather: the communicator has ", comm.world_size(), " ranks, expected ",
                           world_size_));
    }
    if (flat_of("gather: local", local.view(), false).count != slots()) {
      throw ValueError(cat("gather: local has ", local.size(), " elements, expected ", slots()));
    }
    return std::make_shared<Tensor>(
        Tensor::zeros({slots() * world_size_}, local.dtype(), local.device(), stream));
  });
  handshake.agree({{"shape", shape_text(shape_)}, {"dtype", to_string(local.dtype())}});
  local.order_before(stream);
  comm.all_gather(flat_of("gather: local", local.view(), false),
                  flat_of("gather", padded->view(), true), stream);
  backend_for(local.device()).synchronize(stream);
  comm.check();
  return Tensor({padded->data(), local.dtype(), local.device(), shape_}, padded);
}

Shard FlatLayout::repartition(const std::vector<Tensor>& shards, int new_rank, int new_world_size,
                              Stream stream) const {
  if (std::ssize(shards) != world_size_)
    throw ValueError(cat("repartition: got ", shards.size(), " shards, expected ", world_size_));
  for (int rank = 0; rank < world_size_; ++rank) {
    const std::string role = cat("shard ", rank);
    const Tensor& shard = shards[rank];
    check_memory({"repartition", role}, shard.view());
    check_device({"repartition", role}, shard.view(), shards.front().device());
    check_dtype({"repartition", role}, shard.dtype(), {shards.front().dtype()});
    const auto [start, stop] = range(rank);
    if (shard.size() != slots() && shard.size() != stop - start) {
      throw ValueError(
          cat("repartition: ", role, " has ", shard.size(), " elements, expected ", slots()));
    }
  }
  Shard result = FlatLayout(shape_, new_world_size).blank(new_rank, shards.front(), stream);
  for (int rank = 0; rank < world_size_; ++rank) {
    const auto [start, stop] = range(rank);
    const Interval shared = overlap({start, stop}, {result.part.start, result.part.stop});
    copy_interval(result.local, shared.start - result.part.start, shards[rank],
                  {shared.start - start, shared.stop - start}, stream);
  }
  return result;
}

}  // namespace shardstep
