#include <vector>

#include "cpu/access.hpp"
#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

// An id in the upper half and its position in the lower, so that sorting keeps positions in order.
using Use = std::uint64_t;

std::int64_t id_of(Use use) { return static_cast<std::int64_t>(use >> 32U); }

SHARDSTEP_VECTORISED void sum_uses(const VocabGradientArgs& args, std::span<const Use> uses,
                                   Span columns) {
  Block total{};
  Block buffer;
  for (std::size_t first = 0; first < uses.size(); first += kRowsPerPiece) {
    Block piece{};
    for (const Use use :
         uses.subspan(first, std::min<std::size_t>(kRowsPerPiece, uses.size() - first))) {
      const RowView row(args.grad_out, static_cast<std::uint32_t>(use), args.width);
      const float* values = read(row.get(), columns, buffer);
      for (int i = 0; i < columns.count; ++i) piece[i] += values[i];
    }
    for (int i = 0; i < columns.count; ++i) total[i] += piece[i];
  }
  const RowView row(args.into, id_of(uses.front()) - args.range.start, args.width);
  if (args.adds) {
    const float* before = read(row.get(), columns, buffer);
    for (int i = 0; i < columns.count; ++i) total[i] += before[i];
  }
  write(row.get(), columns, total.data());
}

}  // namespace

void CpuBackend::fingerprint(const FingerprintArgs& args, Stream /*stream*/) {
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < args.ids.count; ++i) sum += args.share(i);
  args.conclude(sum);
}

void CpuBackend::lookup(const LookupArgs& args, Stream /*stream*/) {
  if (args.width == 0) return;
  dispatch(args.table.scalar, [&]<class T>(T) {
    parallel_for(args.ids.count, rows_per_task(args.width), [&](std::int64_t token) {
      T* out = static_cast<T*>(args.out) + token * args.width;
      const std::int64_t id = args.ids[token];
      if (!args.range.owns(id)) return static_cast<void>(std::fill_n(out, args.width, T{}));
      const T* row = args.table.row<const T>(id - args.range.start);
      if (args.table.step == 1) return static_cast<void>(std::copy_n(row, args.width, out));
      for (std::int64_t i = 0; i < args.width; ++i) out[i] = row[i * args.table.step];
    });
  });
}

std::int64_t CpuBackend::vocab_scratch_bytes(std::int64_t tokens, std::int64_t /*width*/) {
  return tokens * static_cast<std::int64_t>(sizeof(Use));
}

void CpuBackend::vocab_gradient(const VocabGradientArgs& args, Stream stream) {
  if (!args.adds) clear(args.into.data, args.into_bytes(), stream);
  auto* first = static_cast<Use*>(args.scratch);
  Use* last = first;
  for (std::int64_t token = 0; token < args.ids.count; ++token) {
    const std::int64_t id = args.ids[token];
    if (args.takes(id)) *last++ = static_cast<Use>(id) << 32U | static_cast<Use>(token);
  }
  std::sort(first, last);
  std::vector<const Use*> bounds;
  for (const Use* use = first; use != last; ++use) {
    if (use == first || id_of(*use) != id_of(use[-1])) bounds.push_back(use);
  }
  const std::int64_t blocks = (args.width + kBlockSize - 1) / kBlockSize;
  const std::int64_t tasks = std::ssize(bounds) * blocks;
  bounds.push_back(last);
  parallel_for(tasks, std::clamp<std::int64_t>(tasks / 256, 1, 64), [&](std::int64_t task) {
    sum_uses(args, {bounds[task / blocks], bounds[task / blocks + 1]},
             block_at(task % blocks * kBlockSize, args.width));
  });
}

}  // namespace shardstep::cpu
