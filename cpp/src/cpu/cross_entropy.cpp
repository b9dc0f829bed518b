#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/lanes.hpp"

namespace shardstep::cpu {
namespace {

SHARDSTEP_VECTORISED void summarise(const CrossEntropyArgs& args, std::int64_t token) {
  LogitSums& summary = args.own[token] = {};
  if (!args.counts(token)) return;
  const RowView row(args.logits, token, args.width());
  const std::int64_t column = args.target[token] - args.range.start;
  double exponentials = 0;
  double total = 0;
  Block buffer;
  for (std::int64_t begin = 0; begin < args.width(); begin += kBlockSize) {
    const Span span = block_at(begin, args.width());
    const float* logits = read(row.get(), span, buffer);
    if (column >= begin && column < begin + span.count) summary.target = logits[column - begin];
    total += sum_lanes(logits, span.count);
    const float peak = peak_of_lanes(logits, span.count, summary.peak);
    for (int i = 0; i < span.count; ++i) buffer[i] = decay(logits[i] - peak);
    exponentials = exponentials * decay(summary.peak - peak) + sum_lanes(buffer.data(), span.count);
    summary.peak = peak;
  }
  summary.exponentials = static_cast<float>(exponentials);
  summary.total = static_cast<float>(total);
}

SHARDSTEP_VECTORISED void differentiate(const LogitGradientArgs& args, std::int64_t token) {
  const std::int64_t width = args.loss.width();
  const View gradient{.data = args.gradient, .scalar = args.loss.logits.scalar};
  const RowView row(args.loss.logits, token, width);
  const bool counts = args.loss.counts(token);
  const LogitSlope slope = args.slope(token);
  const std::int64_t column = args.column(token);
  Block buffer{};
  for (std::int64_t begin = 0; begin < width; begin += kBlockSize) {
    const Span span = block_at(begin, width);
    if (counts) {
      const float* logits = read(row.get(), span, buffer);
      for (int i = 0; i < span.count; ++i) buffer[i] = slope.plain(logits[i]);
      if (column >= begin && column < begin + span.count) buffer[column - begin] -= slope.at_target;
    }
    write(gradient, {token * width + begin, span.count}, buffer.data());
  }
}

}  // namespace

void CpuBackend::summarise_logits(const CrossEntropyArgs& args, Stream /*stream*/) {
  parallel_for(args.target.count, rows_per_task(args.width()),
               [&](std::int64_t token) { summarise(args, token); });
}

void CpuBackend::cross_entropy(const CrossEntropyArgs& args, Stream /*stream*/) {
  double sum = 0;
  double count = 0;
  for (std::int64_t token = 0; token < args.target.count; ++token) {
    conclude_token(args, token);
    sum += args.losses[token];
    count += args.counts(token) ? 1 : 0;
  }
  conclude_loss(args, sum, count);
}

void CpuBackend::logit_gradient(const LogitGradientArgs& args, Stream /*stream*/) {
  parallel_for(args.loss.target.count, rows_per_task(args.loss.width()),
               [&](std::int64_t token) { differentiate(args, token); });
}

}  // namespace shardstep::cpu
