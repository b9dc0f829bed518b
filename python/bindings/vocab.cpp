// The handle under both shardstep.VocabEmbedding and the torch module.
#include "dlpack.hpp"
#include "shardstep/vocab_rows.hpp"

namespace shardstep::python {
namespace {

using detail::VocabRows;

// The local shape, the dtype, the device, the vocabulary's size and the first row.
using TableSpec = std::tuple<Shape, std::string, std::string, std::int64_t, std::int64_t>;
// The logits, the target, ignore_index, the reduction, the smoothing, and memory for what is saved.
using LossSpec = std::tuple<py::object, py::object, std::int64_t, int, double, py::object>;

detail::VocabTable table_of(const TableSpec& spec) {
  const auto& [shape, dtype, device, size, start] = spec;
  return {shape, parse_dtype(dtype), parse_device(device), size, start};
}

void agree(const TableSpec& spec, const std::optional<Communicator>& comm,
           std::optional<std::int64_t> padding_idx) {
  const detail::VocabTable table = refusing(comm, [&] { return table_of(spec); });
  without_gil([&] { detail::agree_on_vocab(table, {comm, padding_idx}, {}); });
}

TensorHandle vocab_shard(const py::object& weight, const py::object& stream) {
  Importer importer("VocabEmbedding", stream);
  TensorHandle handle = importer.own(weight, {"the weight"}, Use::kWrite);
  detail::check_vocab_shard(handle.tensor.view());
  importer.stream();
  return handle;
}

std::tuple<TensorHandle, std::int64_t, std::int64_t> own_rows(
    const py::object& weight, const std::optional<Communicator>& comm, const py::object& stream) {
  Importer importer("VocabEmbedding", stream);
  const TensorHandle full = importer.own(weight, {"the weight"}, Use::kRead);
  const auto [rows, start] =
      importer.run([&](Stream on) { return detail::own_rows(full.tensor, comm, on); });
  return {{rows, full.producer}, full.tensor.shape()[0], start};
}

// What the caller gave to be written, or else a new tensor.
class Output {
 public:
  Output(Importer& importer, py::object given, const char* role, const TensorView& like,
         const Shape& shape)
      : object_(std::move(given)) {
    if (object_.is_none()) {
      const Producer producer = importer.last_producer();
      object_ = py::cast(TensorHandle{Tensor::empty(shape, like.dtype, like.device), producer});
    }
    view_ = importer.borrow(object_, {role}, Use::kWrite);
  }

  // Calls `queue(view, stream)`, and returns the tensor and Importer::in_use.
  py::tuple fill(Importer& importer, const auto& queue) const {
    importer.run([&](Stream on) { queue(view_, on); });
    if (py::isinstance<TensorHandle>(object_))
      object_.cast<const TensorHandle&>().tensor.record_write(importer.streams().chosen());
    return py::make_tuple(object_, importer.in_use(view_.device));
  }

 private:
  py::object object_;
  TensorView view_;
};

py::tuple forward(VocabRows& rows, const py::object& weight, const py::object& ids,
                  const py::object& out, const py::object& stream) {
  Importer importer("forward", stream);
  const TensorView table = importer.borrow(weight, {"the weight"}, Use::kRead);
  const TensorView given = importer.borrow(ids, {"ids"}, Use::kRead);
  Shape shape(given.shape.begin(), given.shape.end());
  shape.push_back(table.shape.empty() ? 0 : table.shape.back());
  const auto queue = [&](TensorView to, Stream on) { rows.forward(table, given, to, on); };
  return Output(importer, out, "out", table, shape).fill(importer, queue);
}

py::tuple backward(VocabRows& rows, const py::object& weight, const py::object& ids,
                   const py::object& grad_out, const py::object& into, const py::object& stream) {
  Importer importer("backward", stream);
  const TensorView table = importer.borrow(weight, {"the weight"}, Use::kRead);
  const TensorView given = importer.borrow(ids, {"ids"}, Use::kRead);
  const TensorView incoming = importer.borrow(grad_out, {"grad_out"}, Use::kRead);
  const Output output(importer, into, "into", table, {table.shape.begin(), table.shape.end()});
  return output.fill(importer, [&](TensorView to, Stream on) {
    rows.backward(given, incoming, to, {.fresh = into.is_none()}, on);
  });
}

// The next calls serve autograd, which owns all their memory and keeps it valid on its stream.

void gradient(VocabRows& rows, const py::object& ids, const py::object& grad_out,
              const py::object& out, const py::object& scratch) {
  Importer importer("backward", py::none());
  const TensorView given = importer.borrow(ids, {"ids"}, Use::kRead);
  const TensorView incoming = importer.borrow(grad_out, {"grad_out"}, Use::kRead);
  const TensorView result = importer.borrow(out, {"out"}, Use::kPeek);
  const Flat memory =
      flat_of("backward: scratch", importer.borrow(scratch, {"scratch"}, Use::kPeek), true);
  importer.run([&](Stream on) {
    rows.backward(given, incoming, result, {.fresh = true, .checked = false, .scratch = memory},
                  on);
  });
}

detail::LossInputs inputs_of(const LossSpec& spec, Importer& importer) {
  const auto& [logits, target, ignore_index, reduction, smoothing, saved] = spec;
  return {importer.borrow(logits, {"logits"}, Use::kRead),
          importer.borrow(target, {"target"}, Use::kRead),
          ignore_index,
          static_cast<detail::LossReduction>(reduction),
          smoothing,
          flat_of("cross_entropy: saved", importer.borrow(saved, {"saved"}, Use::kPeek), true)};
}

void cross_entropy(VocabRows& rows, const LossSpec& spec, const py::object& loss) {
  Importer importer("cross_entropy", py::none());
  const detail::LossInputs inputs = inputs_of(spec, importer);
  const TensorView result = importer.borrow(loss, {"the loss"}, Use::kPeek);
  importer.run([&](Stream on) { rows.cross_entropy(inputs, result, on); });
}

void logit_gradient(const VocabRows& rows, const LossSpec& spec, const py::object& grad_loss,
                    const py::object& out) {
  Importer importer("cross_entropy", py::none());
  const detail::LossInputs inputs = inputs_of(spec, importer);
  const TensorView incoming = importer.borrow(grad_loss, {"the loss's gradient"}, Use::kRead);
  const TensorView result = importer.borrow(out, {"the gradient"}, Use::kPeek);
  importer.run([&](Stream on) { rows.cross_entropy_backward(inputs, incoming, result, on); });
}

}  // namespace

void bind_vocab(py::module_& module) {
  py::class_<VocabRows>(module, "VocabRows", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](const TableSpec& spec, const std::optional<Communicator>& comm,
                       std::optional<std::int64_t> padding_idx, bool compares) {
        return without_gil([&] {
          return std::make_unique<VocabRows>(table_of(spec), VocabOptions{comm, padding_idx},
                                             compares);
        });
      }))
      .def("start", &VocabRows::start)
      .def("stop", &VocabRows::stop)
      .def("check", &VocabRows::check, Waits())
      .def("scratch_bytes", &VocabRows::scratch_bytes)
      .def("saved_floats", &VocabRows::saved_floats)
      .def("forward", forward)
      .def("backward", backward)
      .def("gradient", gradient)
      .def("cross_entropy", cross_entropy)
      .def("logit_gradient", logit_gradient);
  module.def("agree_on_vocab", agree);
  module.def("vocab_shard", vocab_shard);
  module.def("own_rows", own_rows);
}

}  // namespace shardstep::python
