// One task's share of the tracked norms.
#pragma once

#include "cpu/access.hpp"

namespace shardstep::cpu {

class ChangeSums {
 public:
  ChangeSums(const Tables& tables, std::int32_t tensor)
      : total_(tables.tracking.totals != nullptr
                   ? tables.tracking.totals + tables.tracking.places[tensor]
                   : nullptr),
        row_(tables.tensors + tensor) {}

  // On either side of a write to the span's weights. They do nothing if nothing is tracked.
  void before(Span span) {
    if (total_ != nullptr) read_masters(span, before_);
  }
  void after(Span span) {
    if (total_ != nullptr) add(span);
  }
  void submit() const;

 private:
  void read_masters(Span span, Block& masters) const;
  void add(Span span);

  Change* total_;
  const TensorRow* row_;
  Block before_;
  Accumulator update_;
  Accumulator weight_;
};

}  // namespace shardstep::cpu
