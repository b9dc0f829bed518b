// A copy of part of a tensor, for set-up. It waits for its work.
#pragma once

#include "base/table.hpp"

namespace shardstep {

// Copies the source's row-major elements `from` into the flat `target`, starting at `at`.
// Both have one dtype and device.
inline void copy_interval(const Tensor& target, std::int64_t at, const Tensor& source,
                          Interval from, Stream stream) {
  if (from.size() <= 0) return;
  const std::int64_t bytes = source.dtype().bytes();
  Backend& backend = backend_for(source.device());
  source.order_before(stream);
  const DeviceArray<Axis> axes(backend, axes_of(source.view()), stream);
  const View view = make_view(source.view(), from.start, axes.data(), axes.size());
  void* to = advance(target.data(), at * bytes);
  if (view.contiguous()) {
    backend.transfer(to, view.data, from.size() * bytes, stream);
  } else {
    backend.copy({{.data = to}, view, from.size(), bytes}, stream);
  }
  backend.synchronize(stream);
}

}  // namespace shardstep
