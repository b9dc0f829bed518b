// The head's kernels. Its products, and so its blocks, are float32.
#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/lanes.hpp"

namespace shardstep::cpu {
namespace {

SHARDSTEP_VECTORISED void convert_span(const ConvertArgs& args, std::int64_t row, Span span) {
  const ConvertArgs::Scale scale = args.scale();
  Block buffer;
  const std::int64_t source = args.source(row);
  const bool present = args.from.data != nullptr && source >= 0;
  if (!present) buffer.fill(source < 0 ? 0 : 1);
  const float* values =
      present ? read(RowView(args.from, source, args.width).get(), span, buffer) : buffer.data();
  dispatch(args.through, [&]<class T>(T) {
    for (int i = 0; i < span.count; ++i) buffer[i] = widen(narrow<T>(scale.times(values[i])));
  });
  write({.data = args.to, .scalar = args.scalar}, {row * args.pitch + span.begin, span.count},
        buffer.data());
}

void read_logits(const LogitBlock& block, std::int64_t row, Span span, Block& logits) {
  const float* raw = block.row<const float>(row) + span.begin;
  const float* bias = block.bias != nullptr ? block.bias + span.begin : nullptr;
  const LogitMap map = block.map;
  std::copy_n(raw, span.count, logits.data());
  for (int i = 0; bias != nullptr && i < span.count; ++i) logits[i] += bias[i];
  for (int i = 0; i < span.count; ++i) logits[i] *= map.scale;
  for (int i = 0; map.cap != 0 && i < span.count; ++i) logits[i] = map.capped(logits[i]);
}

SHARDSTEP_VECTORISED void summarise_row(const LogitBlock& block, std::int64_t row) {
  const int target = block.target_column(row);
  LogitSums sums;
  Block logits;
  Block terms;
  for (std::int64_t begin = 0; begin < block.columns; begin += kBlockSize) {
    const Span span = block_at(begin, block.columns);
    read_logits(block, row, span, logits);
    LogitSums part{.peak = peak_of_lanes(logits.data(), span.count, kLowestPeak)};
    for (int i = 0; i < span.count; ++i) terms[i] = decay(logits[i] - part.peak);
    part.exponentials = sum_lanes(terms.data(), span.count);
    if (block.with_moment) {
      for (int i = 0; i < span.count; ++i) terms[i] *= bounded(logits[i] - part.peak);
      part.moment = sum_lanes(terms.data(), span.count);
    }
    if (block.with_total) part.total = sum_lanes(logits.data(), span.count);
    if (target >= begin && target < begin + span.count) part.target = logits[target - begin];
    sums.merge(part);
  }
  block.record(row, sums);
}

SHARDSTEP_VECTORISED void differentiate_row(const LogitBlock& block, std::int64_t row) {
  const LogitSlope slope = block.slopes[row];
  const LogitMap map = block.map;
  Block logits;
  for (std::int64_t begin = 0; begin < block.columns; begin += kBlockSize) {
    const Span span = block_at(begin, block.columns);
    read_logits(block, row, span, logits);
    float* out = block.gradient_row<float>(row) + begin;
    const auto target = static_cast<int>(block.target_column(row) - begin);
    for (int i = 0; i < span.count; ++i) out[i] = slope.at(logits[i], i == target, map);
  }
}

}  // namespace

void CpuBackend::convert(const ConvertArgs& args, Stream /*stream*/) {
  const std::int64_t spans = (args.width + kBlockSize - 1) / kBlockSize;
  parallel_for(args.rows * spans, rows_per_task(kBlockSize), [&](std::int64_t task) {
    convert_span(args, task / spans, block_at(task % spans * kBlockSize, args.width));
  });
}

void CpuBackend::summarise_block(const LogitBlock& block, Stream /*stream*/) {
  parallel_for(block.tokens, rows_per_task(block.columns),
               [&](std::int64_t row) { summarise_row(block, row); });
}

void CpuBackend::differentiate_block(const LogitBlock& block, Stream /*stream*/) {
  parallel_for(block.tokens, rows_per_task(block.columns),
               [&](std::int64_t row) { differentiate_row(block, row); });
}

void CpuBackend::select_tokens(const SelectArgs& args, Stream /*stream*/) {
  std::int64_t labelled = 0;
  for (std::int64_t token = 0; token < args.target.count; ++token) {
    const std::int64_t id = args.target[token];
    args.place(token, id, labelled);
    labelled += id != args.ignore_index ? 1 : 0;
  }
  args.conclude(labelled);
}

void CpuBackend::conclude_tokens(const ConcludeArgs& args, Stream /*stream*/) {
  parallel_for(args.count, kChunkSize, [&](std::int64_t index) { args.conclude(index); });
}

void CpuBackend::reduce_loss(const ReduceLossArgs& args, Stream /*stream*/) {
  double sum = 0;
  for (std::int64_t row = 0; row < args.rows; ++row) sum += args.tokens.softmax[row].loss;
  *args.loss = static_cast<float>(sum / args.tokens.totals->divisor);
}

void CpuBackend::find_slopes(const SlopeArgs& args, Stream /*stream*/) {
  if (args.largest != nullptr) {
    float largest = 0;
    for (std::int64_t index = 0; index < args.count; ++index)
      largest = fmaxf(largest, args.magnitude(args.first + index));
    args.conclude_largest(largest);
  }
  parallel_for(args.count, kChunkSize, [&](std::int64_t index) { args.find(index); });
}

}  // namespace shardstep::cpu
