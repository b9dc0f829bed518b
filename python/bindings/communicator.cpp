#include "base/backend.hpp"
#include "comm/handshake.hpp"
#include "dlpack.hpp"

namespace shardstep::python {
namespace {

constexpr std::array kReductions{"sum", "max", "min"};

// Calls the methods of a Python object, with flat tensors and the stream's handle.
class CallbackTransport final : public Transport {
 public:
  CallbackTransport(py::object target, int rank, int world_size, Device device)
      : target_(share(std::move(target))), rank_(rank), world_size_(world_size), device_(device) {}

  int rank() const override { return rank_; }
  int world_size() const override { return world_size_; }
  Device device() const override { return device_; }
  bool reaches(Device /*other*/) const override { return true; }

  void all_reduce(const Flat& data, Reduction reduction, Stream stream) override {
    call("all_reduce", stream, wrap(data), kReductions.at(static_cast<std::size_t>(reduction)));
  }
  void reduce_scatter(const Flat& full, const Flat& out, Stream stream) override {
    call("reduce_scatter", stream, wrap(full), wrap(out));
  }
  void all_gather(const Flat& local, const Flat& out, Stream stream) override {
    call("all_gather", stream, wrap(local), wrap(out));
  }
  void broadcast(const Flat& data, int root, Stream stream) override {
    call("broadcast", stream, wrap(data), root);
  }
  void all_to_all(const Flat& send, std::span<const std::int64_t> sent, const Flat& receive,
                  std::span<const std::int64_t> received, Stream stream) override {
    call("all_to_all", stream, wrap(send), Shape(sent.begin(), sent.end()), wrap(receive),
         Shape(received.begin(), received.end()));
  }

 private:
  static TensorHandle wrap(const Flat& flat) {
    return {Tensor({flat.data, flat.dtype, flat.device, Shape{flat.count}})};
  }

  template <class... Args>
  void call(const char* method, Stream stream, Args... args) {
    const py::gil_scoped_acquire gil;
    try {
      py::handle(static_cast<PyObject*>(target_.get()))
          .attr(method)(std::move(args)..., reinterpret_cast<std::uintptr_t>(stream.handle));
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw CommunicationError(
          cat("rank ", rank_, ": ", method, " failed: ", std::string(py::str(error.value()))));
    }
  }

  std::shared_ptr<void> target_;
  int rank_;
  int world_size_;
  Device device_;
};

py::object all_reduce(const Communicator& comm, const py::object& x, const py::object& op,
                      const py::object& stream) {
  const auto* found =
      std::ranges::find_if(kReductions, [&](const char* name) { return op.equal(py::str(name)); });
  if (found == kReductions.end())
    throw ValueError("all_reduce: op is " + shown(op) + ", expected 'sum', 'max' or 'min'");
  Importer importer("all_reduce", stream);
  const Flat data = flat_of("all_reduce: x", importer.borrow(x, {"x"}, Use::kWrite), true);
  importer.run([&](Stream on) {
    comm.all_reduce(data, static_cast<Reduction>(found - kReductions.begin()), on);
  });
  return importer.in_use(data.device);
}

// A collective that reads one tensor and writes another.
auto from_to(const char* call, const char* role,
             void (Communicator::*method)(const Flat&, const Flat&, Stream) const) {
  return [=](const Communicator& comm, const py::object& source, const py::object& out,
             const py::object& stream) {
    Importer importer(call, stream);
    const std::string prefix = cat(call, ": ");
    const Flat from = flat_of(prefix + role, importer.borrow(source, {role}, Use::kRead), false);
    const Flat to = flat_of(prefix + "out", importer.borrow(out, {"out"}, Use::kWrite), true);
    importer.run([&](Stream on) { (comm.*method)(from, to, on); });
    return importer.in_use(to.device);
  };
}

void broadcast(const Communicator& comm,
               const std::vector<std::pair<std::string, py::object>>& tensors, int root,
               const py::object& stream) {
  std::optional<Importer> importer;
  Communicator::Named views;
  const Stream on = refusing(comm, [&] {
    importer.emplace("broadcast", stream);
    for (const auto& [name, tensor] : tensors) {
      // The bits under a conjugated view mean the same wherever it is one, and names are compared.
      const bool lazy = Importer::conjugated(tensor) && !importer->negated(tensor);
      views.emplace_back(
          lazy ? name + ".conj()" : name,
          importer->borrow(tensor, {"tensor", &name}, lazy ? Use::kPeek : Use::kWrite));
    }
    return importer->stream();
  });
  without_gil([&] { comm.broadcast(views, root, on); });
}

template <class Result, class Argument>
auto in_handshake(Result (Handshake::*method)(Argument) const) {
  return [method](const Communicator& comm, std::string_view call, Argument argument) {
    return (Handshake(comm, call, {}).*method)(argument);
  };
}

py::dict stats_of(const Communicator& comm) {
  const Communicator::Stats stats = comm.stats();
  return py::dict("calls"_a = stats.calls, "bytes_sent"_a = stats.bytes_sent,
                  "max_message_bytes"_a = stats.max_message_bytes);
}

}  // namespace

void bind_communicator(py::module_& module) {
  py::class_<Communicator>(module, "Communicator", py::release_gil_before_calling_cpp_dtor())
      .def("rank", &Communicator::rank)
      .def("world_size", &Communicator::world_size)
      .def("device", [](const Communicator& comm) { return to_string(comm.device()); })
      .def("stats", stats_of)
      .def("bounded", &Communicator::bounded)
      .def("max_chunk_bytes", &Communicator::max_chunk_bytes)
      .def("all_reduce", all_reduce)
      .def("reduce_scatter", from_to("reduce_scatter", "full", &Communicator::reduce_scatter))
      .def("all_gather", from_to("all_gather", "local", &Communicator::all_gather))
      .def("broadcast", broadcast)
      .def("refuse", in_handshake(&Handshake::refuse), Waits())
      .def("agree", in_handshake(&Handshake::agree), Waits())
      .def("share", in_handshake(&Handshake::share), Waits())
      .def("close", &Communicator::close, Waits());

  module.def(
      "nccl_unique_id", [] { return py::bytes(without_gil(nccl_unique_id)); },
      "Return the bytes that one rank makes and every rank gives to NcclCommunicator.");
  module.def("nccl_version", cuda::nccl_version, Waits());
  module.def("nccl_communicator", [](const std::string& id, int rank, int world_size,
                                     const std::string& device, double timeout) {
    watch_interrupts();
    return without_gil(
        [&] { return nccl_communicator(id, rank, world_size, parse_device(device), timeout); });
  });
  module.def("callback_communicator",
             [](py::object target, int rank, int world_size, const std::string& device) {
               return Communicator(std::make_shared<CallbackTransport>(
                   std::move(target), rank, world_size, parse_device(device)));
             });
}

}  // namespace shardstep::python
