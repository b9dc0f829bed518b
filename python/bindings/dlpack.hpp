// DLPack, both ways.
#pragma once

#include <vector>

#include "bindings.hpp"
#include "stream.hpp"

namespace shardstep::python {

// shardstep.Tensor.
struct TensorHandle {
  Tensor tensor;
  Producer producer{};
};

// What an argument is, for an error message: `step: gradient of "w"`.
struct Label {
  const char* role;
  const std::string* name = nullptr;
};

enum class Use : std::uint8_t {
  kRead,
  kWrite,
  kPeek,  // The memory as it lies, even if it is `negated` or `conjugated`.
};

// The tensors of one call from Python. Needs the GIL, also to be destroyed.
class Importer {
 public:
  Importer(const char* call, py::handle stream) : call_(call), streams_(call, stream) {}

  // Valid while `object` and this importer live. If `lasting`, the importer alone is enough.
  TensorView borrow(py::handle object, const Label& label, Use use, bool lasting = false);
  // The same, and refuses a torch tensor whose storage has shrunk under it. Asking takes as long as
  // several borrowings, so a step does not ask of its gradients.
  TensorView whole(py::handle object, const Label& label, Use use, bool lasting = false);
  // Keeps the memory alive.
  TensorHandle own(py::handle object, const Label& label, Use use);

  // torch exports the memory under a lazily negated view, which holds the opposite values.
  bool negated(py::handle object);
  // Likewise, for complex values.
  static bool conjugated(py::handle object);

  const char* call() const { return call_; }
  StreamChoice& streams() { return streams_; }
  // The stream to work on, behind whatever makes the tensors.
  Stream stream() const;
  // Calls `body` with that stream, and without the GIL.
  auto run(const auto& body) const {
    const Stream on = stream();
    return without_gil([&] { return body(on); });
  }
  // After work on `device` that was not waited for. None if the given objects may be freed at once,
  // or went into a graph, whose user keeps them.
  // Otherwise a call that waits for the work, and a list that must live until then, as they must.
  py::object in_use(Device device) const;
  Producer last_producer() const { return producer_; }

 private:
  struct Kind {
    PyTypeObject* type = nullptr;
    Producer producer;
    bool ours = false;
    py::object is_neg;           // Of a type with lazily negated views.
    py::object untyped_storage;  // Of a type whose storage can be resized.
  };

  const Kind& kind_of(py::handle object);
  TensorView from_exchange(py::handle object, const Label& label, bool lasting);
  TensorView from_protocol(py::handle object, const Label& label);
  TensorView describe(const DLTensor& tensor, std::uint64_t flags, const Label& label) const;
  std::string subject(const Label& label) const {
    return cat(ErrorLabel{call_, label.role, label.name});
  }

  const char* call_;
  StreamChoice streams_;
  std::vector<Kind> kinds_;
  Producer producer_;
  py::list temporaries_;
  std::vector<Tensor> ours_;
};

// DLPack's C interface for tensors of that type, or null.
const DLPackExchangeAPI* exchange_api_of(py::handle type);
Stream exchange_stream(const DLPackExchangeAPI& api, Device device);

// Tensor.__dlpack__ and Tensor.__dlpack_device__.
py::object export_dlpack(const TensorHandle& self, std::optional<std::intptr_t> stream,
                         std::optional<std::pair<int, int>> max_version,
                         std::optional<std::pair<int, int>> dl_device, std::optional<bool> copy);
std::pair<int, int> dlpack_device(const TensorHandle& self);

}  // namespace shardstep::python
