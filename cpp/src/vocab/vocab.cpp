// Setting up a sharded table.
#include "shardstep/vocab.hpp"

#include <algorithm>

#include "base/interval_copy.hpp"
#include "comm/handshake.hpp"
#include "shardstep/error.hpp"
#include "shardstep/vocab_rows.hpp"
#include "vocab/rows.hpp"

namespace shardstep {
namespace {

constexpr std::string_view kCall = "VocabEmbedding";
constexpr ErrorLabel kWeight{kCall, "the weight"};

// Makes every rank fail if `body` does, in place of the comparison that follows it.
template <class Body>
auto attempt(const std::optional<Communicator>& comm, Stream stream, Body body) {
  return comm ? Handshake(*comm, kCall, stream).attempt(body) : body();
}

void check_axes(std::span<const std::int64_t> shape) {
  if (shape.size() != 2) {
    throw ValueError(
        cat(kWeight, " has shape ", shape_text(shape), ", expected two axes: rows and width"));
  }
}

void check_table(const detail::VocabTable& table, const VocabOptions& options) {
  check_axes(table.shape);
  float somewhere = 0;
  check_operand(kWeight, {&somewhere, table.dtype, table.device, table.shape});
  const std::int64_t size = table.vocab_size;
  if (size < 1 || size >= std::int64_t{1} << 31)
    throw ValueError(cat(kCall, ": the vocabulary size is ", size, ", expected 1 to 2^31 - 1"));
  checked_size(kWeight, Shape{size, table.shape[1]});
  if (table.vocab_start < 0 || (table.shape[0] > 0 && table.vocab_start > size - table.shape[0])) {
    throw ValueError(cat(kWeight, " has ", table.shape[0], " rows from ", table.vocab_start,
                         ", expected them within the vocabulary of ", size));
  }
  if (const auto padding = options.padding_idx; padding && (*padding < -size || *padding >= size)) {
    throw ValueError(
        cat(kCall, ": padding_idx is ", *padding, ", expected ", -size, " to ", size - 1));
  }
  if (options.comm) options.comm->check_reach(kCall, table.device);
}

void check_tiling(const std::vector<Interval>& ranges, std::int64_t vocab_size) {
  std::vector<std::pair<std::int64_t, std::size_t>> starts;
  for (std::size_t rank = 0; rank < ranges.size(); ++rank) {
    if (ranges[rank].size() > 0) starts.emplace_back(ranges[rank].start, rank);
  }
  std::ranges::sort(starts);
  starts.emplace_back(vocab_size, ranges.size());
  std::int64_t end = 0;
  std::size_t previous = 0;
  for (const auto& [start, rank] : starts) {
    if (start > end) {
      throw ValueError(cat(kCall, ": the shards leave a gap: no rank has rows ", end, " to ",
                           start - 1,
                           ranges.size() == 1 ? "; expected a comm that reaches them" : ""));
    }
    if (start < end) {
      throw ValueError(cat(kCall, ": the shards of ranks ", previous, " and ", rank,
                           " overlap at row ", start, ", expected them to tile the vocabulary"));
    }
    if (start < vocab_size) end += ranges[rank].size();
    previous = rank;
  }
}

}  // namespace

namespace detail {

void agree_on_vocab(const VocabTable& table, const VocabOptions& options, Stream stream) {
  attempt(options.comm, stream, [&] { check_table(table, options); });
  std::vector<Interval> ranges{{table.vocab_start, table.vocab_start + table.shape[0]}};
  if (options.comm) {
    const Handshake handshake(*options.comm, kCall, stream);
    handshake.agree({{"the vocabulary size", cat(table.vocab_size)},
                     {"the width", cat(table.shape[1])},
                     {"the dtype", to_string(table.dtype)},
                     {"the device", table.device.is_cuda() ? "cuda" : "cpu"},
                     {"padding_idx", options.padding_idx ? cat(*options.padding_idx) : "None"}});
    ranges = handshake.gather(ranges).front();
  }
  check_tiling(ranges, table.vocab_size);
}

void check_vocab_shard(const TensorView& weight) {
  check_axes(weight.shape);
  flat_of("VocabEmbedding: the weight", weight, false);
}

std::pair<Tensor, std::int64_t> own_rows(const Tensor& full,
                                         const std::optional<Communicator>& comm, Stream stream) {
  check_axes(full.shape());
  check_operand(kWeight, full.view());
  const std::int64_t width = full.shape()[1];
  const auto [start, stop] =
      FlatLayout({full.shape()[0]}, comm ? comm->world_size() : 1).range(comm ? comm->rank() : 0);
  Tensor rows = Tensor::empty({stop - start, width}, full.dtype(), full.device());
  copy_interval(rows, 0, full, {start * width, stop * width}, stream);
  return {std::move(rows), start};
}

}  // namespace detail

VocabEmbedding::VocabEmbedding(Tensor weight, std::int64_t vocab_size, std::int64_t vocab_start,
                               const VocabOptions& options, Stream stream)
    : weight_{std::move(weight), {}} {
  const Tensor& local = weight_.local;
  attempt(options.comm, stream, [&] { detail::check_vocab_shard(local.view()); });
  const detail::VocabTable table{local.shape(), local.dtype(), local.device(), vocab_size,
                                 vocab_start};
  detail::agree_on_vocab(table, options, stream);
  rows_ = std::make_shared<detail::VocabRows>(table, options);
  const std::int64_t width = local.shape()[1];
  weight_.part = {{vocab_size, width}, rows_->start() * width, rows_->stop() * width};
}

VocabEmbedding VocabEmbedding::from_full(const Tensor& full, const VocabOptions& options,
                                         Stream stream) {
  const auto [rows, start] =
      attempt(options.comm, stream, [&] { return detail::own_rows(full, options.comm, stream); });
  return {rows, full.shape()[0], start, options, stream};
}

std::int64_t VocabEmbedding::vocab_start() const { return rows_->start(); }
std::int64_t VocabEmbedding::vocab_end() const { return rows_->stop(); }

void VocabEmbedding::forward(const TensorView& ids, const TensorView& out, Stream stream) {
  weight_.local.order_before(stream);
  rows_->forward(weight_.local.view(), ids, out, stream);
}

void VocabEmbedding::backward(const TensorView& ids, const TensorView& grad_out,
                              const TensorView& into, Stream stream) {
  rows_->backward(ids, grad_out, into, {}, stream);
}

void VocabEmbedding::check() { rows_->check(); }

}  // namespace shardstep
