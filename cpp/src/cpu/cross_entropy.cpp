
#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

constexpr int kLanes = 16;

// exp(x) for x <= 0, to a unit in the last place, and zero below 1e-38. The standard one does not
// vectorise.
SHARDSTEP_INLINE float decay(float x) {
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float twos = shifted - kRounder;
  const float r = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * r + term;
  return x < -87 ? 0 : series * float_of((bits_of(shifted) + 127U) << 23U);
}

// Folds the values in a fixed number of lanes, so that the order is that of no instruction set.
template <class Fold>
float fold_lanes(const float* values, int count, float start, Fold fold) {
  std::array<float, kLanes> lanes{};
  lanes.fill(start);
  const int whole = count - count % kLanes;
  for (int begin = 0; begin < whole; begin += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = fold(lanes[lane], values[begin + lane]);
  }
  for (int i = whole; i < count; ++i) start = fold(start, values[i]);
  for (const float lane : lanes) start = fold(start, lane);
  return start;
}

SHARDSTEP_VECTORISED void summarise(const CrossEntropyArgs& args, std::int64_t token) {
  Summary& summary = args.own[token] = {};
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
    total += fold_lanes(logits, span.count, 0, std::plus());
    const float peak = fold_lanes(logits, span.count, summary.peak,
                                  [](float a, float b) { return b > a ? b : a; });
    for (int i = 0; i < span.count; ++i) buffer[i] = decay(logits[i] - peak);
    exponentials = exponentials * decay(summary.peak - peak) +
                   fold_lanes(buffer.data(), span.count, 0, std::plus());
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
  const Slope slope = Slope::of(args, token);
  Block buffer{};
  for (std::int64_t begin = 0; begin < width; begin += kBlockSize) {
    const Span span = block_at(begin, width);
    if (counts) {
      const float* logits = read(row.get(), span, buffer);
      for (int i = 0; i < span.count; ++i)
        buffer[i] = decay(logits[i] - slope.peak) * slope.scale - slope.everywhere;
      if (slope.column >= begin && slope.column < begin + span.count)
        buffer[slope.column - begin] -= slope.at_target;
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
