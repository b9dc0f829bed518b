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
// The options, what is saved, the rows if they are known, and a function from a size to as many
// bytes.
using ContextSpec = std::tuple<OptionsSpec, py::object, std::optional<std::int64_t>, py::object>;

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

  HeadResults results(const ResultsSpec& spec) {
    return {optional(spec[0], "the loss", Use::kPeek),
            optional(spec[1], "the entropy", Use::kPeek)};
  }

  HeadResults incoming(const ResultsSpec& spec) {
    return {optional(spec[0], "the loss's gradient", Use::kRead),
            optional(spec[1], "the entropy's gradient", Use::kRead)};
  }

  HeadGradients gradients(const GradientsSpec& spec) {
    const auto one = [&](std::size_t i) { return optional(spec.at(i), "a gradient", Use::kPeek); };
    return {one(0), one(1), one(2)};
  }

  HeadInputs inputs(const InputsSpec& spec) {
    return {borrow(spec[0], "the input", Use::kRead), borrow(spec[1], "the weight", Use::kRead),
            borrow(spec[2], "the target", Use::kRead), optional(spec[3], "the bias", Use::kRead)};
  }

  // The memory of the tensor that a function returns, which is called with the GIL.
  void* memory_from(const py::object& source, auto... arguments) {
    const py::gil_scoped_acquire locked;
    return borrow(taken_.emplace_back(source(arguments...)), "memory", Use::kPeek).data;
  }

  // Calls `body(context)` without the GIL.
  auto run(const ContextSpec& spec, const auto& body) {
    const auto& [options, saved, rows, allocate] = spec;
    detail::HeadContext context{
        loss_options(options),
        borrow(saved, "saved", Use::kPeek),
        rows,
        [&, &source = allocate](std::int64_t bytes) { return memory_from(source, bytes); },
        {}};
    return importer_.run([&](Stream on) {
      context.stream = on;
      return body(context);
    });
  }

 private:
  Importer importer_{"linear_cross_entropy", py::none()};
  std::vector<py::object> taken_;
};

// `memory` is a function from the place of a wanted gradient and a size to at least as many bytes.
std::int64_t head_forward(VocabRows& rows, const ContextSpec& spec, const InputsSpec& given,
                          const ResultsSpec& results, const py::object& memory,
                          const std::array<bool, 3>& wanted) {
  HeadImporter importer;
  const HeadInputs inputs = importer.inputs(given);
  const HeadResults written = importer.results(results);
  detail::HeadPreparation preparation{{}, [&](detail::HeadPart part, std::int64_t bytes) {
                                        return importer.memory_from(memory, static_cast<int>(part),
                                                                    bytes);
                                      }};
  if (wanted[0]) preparation.wanted[0] = inputs.input.dtype;
  if (wanted[1]) preparation.wanted[1] = inputs.weight.dtype;
  if (wanted[2] && inputs.bias) preparation.wanted[2] = inputs.bias->dtype;
  return importer.run(spec, [&](const detail::HeadContext& context) {
    return rows.head({context, inputs}, written, preparation);
  });
}

void head_backward(const VocabRows& rows, const ContextSpec& spec, const InputsSpec& given,
                   const ResultsSpec& incoming, const GradientsSpec& gradients) {
  HeadImporter importer;
  const HeadInputs inputs = importer.inputs(given);
  const HeadResults read = importer.incoming(incoming);
  const HeadGradients written = importer.gradients(gradients);
  importer.run(spec, [&](const detail::HeadContext& context) {
    rows.head_backward({context, inputs}, read, written);
  });
}

void finish_head_gradient(const ContextSpec& spec, int part, const py::object& prepared,
                          const std::string& input_dtype, const py::object& grad_loss,
                          const py::object& out) {
  HeadImporter importer;
  const TensorView incoming = importer.borrow(grad_loss, "the loss's gradient", Use::kRead);
  const TensorView from = importer.borrow(prepared, "what is prepared", Use::kRead);
  const TensorView to = importer.borrow(out, "the gradient", Use::kPeek);
  const detail::PreparedGradient source{static_cast<detail::HeadPart>(part),
                                        {from.data, from.size(), from.dtype, from.device},
                                        parse_dtype(input_dtype)};
  importer.run(spec, [&](const detail::HeadContext& context) {
    detail::finish_head_gradient(context, source, incoming, to);
  });
}

}  // namespace

void bind_head(py::module_& module) {
  module.attr("HEAD_SAVED_TOTALS") = detail::HeadContext::kSavedTotals;
  module.attr("HEAD_SAVED_PER_TOKEN") = detail::HeadContext::kSavedPerToken;
  module.def("head_forward", head_forward);
  module.def("head_backward", head_backward);
  module.def("finish_head_gradient", finish_head_gradient);
}

}  // namespace shardstep::python
