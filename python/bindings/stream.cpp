#include "stream.hpp"

#include <algorithm>

#include "dlpack.hpp"

namespace shardstep::python {
namespace {

Stream current_stream(Producer producer, Device device) {
  if (producer.api != nullptr) return exchange_stream(*producer.api, device);
  const py::object stream =
      py::module_::import("cupy.cuda").attr("get_current_stream")(device.index);
  return stream_at(stream.attr("ptr").cast<std::uintptr_t>());
}

}  // namespace

Stream stream_at(std::uintptr_t handle) {
  return {handle == 1 ? nullptr
                      : reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
}

StreamChoice::StreamChoice(std::string_view call, py::handle given) {
  if (given.is_none()) return;
  auto handle = py::reinterpret_borrow<py::object>(given);
  if (py::hasattr(given, "__cuda_stream__")) {
    const py::object protocol = given.attr("__cuda_stream__");
    handle = (PyCallable_Check(protocol.ptr()) != 0 ? protocol() : protocol)[py::int_(1)];
  }
  const auto message = [&] {
    return cat(call, ": stream is ", shown(given),
               ", expected a cudaStream_t as an integer, or an object with __cuda_stream__");
  };
  if (!py::isinstance<py::int_>(handle) || py::isinstance<py::bool_>(handle))
    throw TypeError(message());
  // Beyond CUDA's three special values a handle is an address, and CUDA would crash on these.
  if (handle < py::int_(0) || (handle > py::int_(2) && handle < py::int_(4096)) ||
      handle > py::int_(INTPTR_MAX)) {
    throw ValueError(message());
  }
  chosen_ = stream_at(handle.cast<std::uintptr_t>());
}

void StreamChoice::consult(Producer producer, Device device) {
  if (!device.is_cuda() || !producer.known()) return;
  for (const Source& source : sources_) {
    if (source.producer == producer && source.device == device) return;
  }
  sources_.push_back({producer, device, current_stream(producer, device)});
  if (!chosen_) chosen_ = sources_.back().stream;
}

Stream StreamChoice::offer(Device device) {
  const Stream stream = chosen();
  const bool listed = std::ranges::any_of(sources_, [&](const Source& source) {
    return !source.producer.known() && source.stream == stream;
  });
  if (!listed) sources_.push_back({{}, device, stream});
  return stream;
}

Stream StreamChoice::settle() const {
  const Stream stream = chosen();
  for (const Source& source : sources_) {
    if (source.stream != stream) order_streams(source.device, source.stream, stream);
  }
  return stream;
}

bool StreamChoice::orders_reuse() const {
  // torch and CuPy hand freed memory back to the stream that allocated it, which we cannot see.
  // Only a program that stays on the default stream is taken to have allocated there.
  return std::ranges::all_of(sources_, [&](const Source& source) {
    return source.producer.known() && source.stream == Stream{} && chosen_ == Stream{};
  });
}

}  // namespace shardstep::python
