#include "shardstep/device.hpp"

#include <charconv>

#include "base/backend.hpp"
#include "base/text.hpp"
#include "shardstep/error.hpp"

namespace shardstep {

std::string to_string(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

Device parse_device(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda(cuda::current_device());
  if (constexpr std::string_view kPrefix = "cuda:"; name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0) {
      return Device::cuda(index);
    }
  }
  throw ValueError(cat("device is ", quote(name), R"(, expected "cpu", "cuda" or "cuda:N")"));
}

Backend& backend_for(Device device) {
  return device.is_cuda() ? cuda::backend(device.index) : cpu::backend();
}

bool is_capturing(Device device, Stream stream) { return backend_for(device).capturing(stream); }

std::function<void()> stream_waiter(Device device, Stream stream) {
  const std::shared_ptr<Event> event = backend_for(device).make_event();
  event->record(stream);
  return [event] { event->wait(); };
}

void order_streams(Device device, Stream first, Stream second) {
  if (first == second) return;
  const auto event = backend_for(device).make_event();
  event->record(first);
  event->order_before(second);
}

}  // namespace shardstep
