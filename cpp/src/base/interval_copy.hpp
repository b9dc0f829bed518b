// Copies between part of a tensor and flat memory on the same device, for set-up.
#pragma once

#include "base/table.hpp"

namespace shardstep {

// `part` counts row-major elements. Only the copy of a strided tensor waits for its work.
inline void copy_flat(const TensorView& tensor, Interval part, void* flat, bool into_flat,
                      Stream stream) {
  const std::int64_t bytes = tensor.dtype.bytes();
  Backend& backend = backend_for(tensor.device);
  if (is_row_major(tensor)) {
    void* own = advance(tensor.data, part.start * bytes);
    return backend.transfer(into_flat ? flat : own, into_flat ? own : flat, part.size() * bytes,
                            stream);
  }
  const OwnedView owned(tensor, stream);
  CopyArgs args{{.data = flat}, owned.get(), part.size(), bytes};
  args.from.first = part.start;
  if (!into_flat) std::swap(args.to, args.from);
  backend.copy(args, stream);
  backend.synchronize(stream);
}

// Copies `from` into the flat `target` of the same dtype, starting at `at`, and waits.
inline void copy_interval(const Tensor& target, std::int64_t at, const Tensor& source,
                          Interval from, Stream stream) {
  if (from.size() <= 0) return;
  source.order_before(stream);
  copy_flat(source.view(), from, advance(target.data(), at * source.dtype().bytes()), true, stream);
  backend_for(source.device()).synchronize(stream);
}

}  // namespace shardstep
