#include "cpu/changes.hpp"

#include <atomic>

#include "cpu/cpu_backend.hpp"

namespace shardstep::cpu {
namespace {

void weigh_chunk(const WeighArgs& args, std::int64_t index) {
  const Chunk& chunk = args.chunks.list[index];
  if (args.tables.updates[chunk.item].active) return;
  ChangeSums sums(args.tables, chunk.item);
  each_block(chunk, [&](Span span) {
    sums.before(span);
    sums.after(span);
  });
  sums.submit();
}

}  // namespace

void ChangeSums::read_masters(Span span, Block& masters) const {
  dispatch_master(row_->format, [&]<class Format>(Format) {
    each_weight<Format>(*row_, span, [out = masters.data()](int i, auto weight, auto extra) {
      out[i] = Format::join(weight, extra);
    });
  });
}

void ChangeSums::add(Span span) {
  Block now;
  read_masters(span, now);
  for (int i = 0; i < span.count; ++i) before_[i] -= now[i];
  update_.add(before_.data(), span.count, 1);
  weight_.add(now.data(), span.count, 1);
}

void ChangeSums::submit() const {
  if (total_ == nullptr) return;
  std::atomic_ref(total_->update) += update_.total().squares;
  std::atomic_ref(total_->weight) += weight_.total().squares;
}

void CpuBackend::weigh_idle(const WeighArgs& args, Stream /*stream*/) {
  each_chunk(args, weigh_chunk);
}

}  // namespace shardstep::cpu
