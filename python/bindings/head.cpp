// The head and its loss. These calls serve autograd, which owns all their memory and keeps it valid
// on its stream.
#include "dlpack.hpp"
#include "shardstep/vocab_rows.hpp"

namespace shardstep::python {
namespace {

using detail::VocabRows;

// The fields of HeadInputs, LossOptions, HeadResults and HeadGradients, in their order.
using InputsSpec = std::array<py::object, 4>;
using OptionsSpec =
    std::tuple<int, std::int64_t, double, std::optional<double>, double, double, bool>;
using ResultsSpec = std::array<py::object, 2>;
using GradientsSpec = std::array<py::object, 3>;
// The inputs, the options, what is saved, the divisor, and a function from a size to as many bytes.
using CallSpec = std::tuple<InputsSpec, OptionsSpec, py::object, py::object, py::object>;

LossOptions loss_options(const OptionsSpec& spec) {
  const auto& [reduction, ignore_index, smoothing, softcap, z_loss, temperature, tf32] = spec;
  return {static_cast<LossReduction>(reduction),
          ignore_index,
          smoothing,
          softcap,
          z_loss,
          temperature,
          tf32};
}

class HeadImporter {
 public:
  TensorView borrow(const py::object& tensor, const char* role, Use use) {
    return importer_.borrow(tensor, {role}, use);
  }

  std::optional<TensorView> optional(const py::object& tensor, const char* role, Use use) {
    return tensor.is_none() ? std::nullopt : std::optional(borrow(tensor, role, use));
  }

  HeadResults results(const ResultsSpec& spec, Use use) {
    return {optional(spec[0], "the loss", use), optional(spec[1], "the entropy", use)};
  }

  HeadGradients gradients(const GradientsSpec& spec) {
    const auto one = [&](std::size_t i) { return optional(spec.at(i), "a gradient", Use::kPeek); };
    return {one(0), one(1), one(2)};
  }

  // Calls `body(call)` without the GIL.
  void run(const CallSpec& spec, const auto& body) {
    const auto& [inputs, options, saved, divisor, allocate] = spec;
    detail::HeadCall call{
        {borrow(inputs[0], "the input", Use::kRead), borrow(inputs[1], "the weight", Use::kRead),
         borrow(inputs[2], "the target", Use::kRead), optional(inputs[3], "the bias", Use::kRead)},
        loss_options(options),
        borrow(saved, "saved", Use::kPeek),
        borrow(divisor, "the divisor", Use::kPeek),
        [&, &source = allocate](std::int64_t bytes) {
          const py::gil_scoped_acquire locked;
          scratch_ = source(bytes);
          return borrow(scratch_, "scratch", Use::kPeek).data;
        },
        {}};
    importer_.run([&](Stream on) {
      call.stream = on;
      body(call);
    });
  }

  void run(const auto& body) const { importer_.run(body); }

 private:
  Importer importer_{"linear_cross_entropy", py::none()};
  py::object scratch_;
};

void head_forward(VocabRows& rows, const CallSpec& spec, const ResultsSpec& results,
                  const GradientsSpec& sums) {
  HeadImporter importer;
  const HeadResults written = importer.results(results, Use::kPeek);
  const HeadGradients summed = importer.gradients(sums);
  importer.run(spec, [&](const detail::HeadCall& call) { rows.head(call, written, summed); });
}

void head_backward(const VocabRows& rows, const CallSpec& spec, const ResultsSpec& incoming,
                   const GradientsSpec& gradients) {
  HeadImporter importer;
  const HeadResults read = importer.results(incoming, Use::kRead);
  const HeadGradients written = importer.gradients(gradients);
  importer.run(spec,
               [&](const detail::HeadCall& call) { rows.head_backward(call, read, written); });
}

void scale_head_sums(const OptionsSpec& options, const py::object& divisor,
                     const py::object& grad_loss, const py::object& sums, const py::object& out) {
  HeadImporter importer;
  const TensorView count = importer.borrow(divisor, "the divisor", Use::kPeek);
  const TensorView incoming = importer.borrow(grad_loss, "the loss's gradient", Use::kRead);
  const TensorView from = importer.borrow(sums, "the sums", Use::kRead);
  const TensorView to = importer.borrow(out, "the gradient", Use::kPeek);
  importer.run([&](Stream on) {
    detail::scale_head_sums(loss_options(options), count, incoming, from, to, on);
  });
}

}  // namespace

void bind_head(py::module_& module) {
  module.attr("HEAD_SAVED_PER_TOKEN") = detail::HeadCall::kSavedPerToken;
  module.def("head_forward", head_forward);
  module.def("head_backward", head_backward);
  module.def("scale_head_sums", scale_head_sums);
}

}  // namespace shardstep::python
