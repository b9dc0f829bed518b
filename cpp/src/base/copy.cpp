#include "base/copy.hpp"

#include "base/checks.hpp"
#include "base/layout.hpp"
#include "base/table.hpp"

namespace shardstep {
namespace {

bool same_bytes(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && is_row_major(a.view()) && is_row_major(b.view());
}

// The tensors are apart, and on one device unless they have the same bytes.
void copy_directly(const Tensor& to, const Tensor& from, Stream stream, Backends backends) {
  Backend& backend = backends(to.device().is_cuda() ? to.device() : from.device());
  if (same_bytes(to, from)) {
    backend.transfer(to.data(), from.data(), to.size() * to.dtype().bytes(), stream);
    backend.synchronize(stream);
    return;
  }
  const OwnedView target(backend, to.view(), stream);
  const OwnedView source(backend, from.view(), stream);
  const std::int64_t raw_bytes = to.dtype() == from.dtype() ? to.dtype().bytes() : 0;
  backend.copy({target.get(), source.get(), to.size(), raw_bytes}, stream);
  backend.synchronize(stream);
}

}  // namespace

Tensor uninitialised(std::string_view call, const Shape& shape, DType dtype, Device device,
                     Backends backends) {
  // Any aligned address will do for checking the shape.
  alignas(16) char somewhere = 0;
  TensorView view{&somewhere, dtype, device, shape};
  check_memory({call, "the new tensor"}, view);
  Buffer memory = backends(device).allocate(view.size() * dtype.bytes());
  view.data = memory.get();
  return Tensor(view, std::move(memory));
}

void copy_elements(const Tensor& to, const Tensor& from, Stream stream, Backends backends) {
  if (on_two_gpus(to, from)) {
    // A kernel cannot run on another GPU's stream, and a default stream's handle means another
    // stream on each. So the host waits, and each GPU then works on its own default stream.
    for (const Device device : {from.device(), to.device()}) backends(device).synchronize(stream);
    stream = {};
  }
  Tensor source = from;
  const auto pack_on = [&](Device device) {
    const Tensor copy = uninitialised("copy_from", from.shape(), from.dtype(), device, backends);
    copy_directly(copy, source, stream, backends);
    source = copy;
  };
  if (from.device() != to.device()) {
    if (!is_row_major(from.view())) pack_on(from.device());
    backends(from.device()).synchronize(stream);
    if (!same_bytes(to, source)) pack_on(to.device());
  } else if (extent_of(to.view()).overlaps(extent_of(from.view()))) {
    pack_on(to.device());
  }
  copy_directly(to, source, stream, backends);
}

}  // namespace shardstep
