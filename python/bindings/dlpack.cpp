#include "dlpack.hpp"

#include "base/layout.hpp"

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "needs DLPack 1.3 or later");

namespace shardstep::python {
namespace {

template <class Managed>
constexpr const char* kCapsuleName =
    std::is_same_v<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";

// Frees the tensor unless a consumer has taken it, which renames the capsule.
template <class Managed>
py::capsule make_capsule(Managed* managed) {
  return py::capsule(
      managed, kCapsuleName<Managed>, +[](PyObject* capsule) {
        if (PyCapsule_IsValid(capsule, kCapsuleName<Managed>) == 0) return;
        const py::error_scope pending;
        auto* held = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kCapsuleName<Managed>));
        if (held->deleter != nullptr) held->deleter(held);
      });
}

// Takes the tensor out of a producer's capsule into one of our own, kept in `keeper`.
template <class Managed>
const Managed* consume(const py::object& capsule, const char* used_name, py::list& keeper) {
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName<Managed>) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Managed>));
  PyCapsule_SetName(capsule.ptr(), used_name);
  keeper.append(make_capsule(managed));
  return managed;
}

bool is_cupy(py::handle object) {
  const py::object cupy = py::module_::import("sys").attr("modules").attr("get")("cupy");
  return py::hasattr(cupy, "ndarray") && py::isinstance(object, cupy.attr("ndarray"));
}

std::optional<Device> device_of(int type, int index) {
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(index);
  return std::nullopt;
}

// torch adds a view's offset to its storage's address even when the storage has been freed.
TensorView without_freed_memory(TensorView view, py::handle object) {
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  constexpr std::intptr_t kLargestOffset = std::intptr_t{1} << 40;  // Most addresses are higher.
  if (address != 0 && address < kLargestOffset && py::hasattr(object, "storage_offset") &&
      address == object.attr("storage_offset")().cast<std::intptr_t>() * view.dtype.bytes()) {
    view.data = nullptr;
  }
  return view;
}

py::object ask_for_capsule(py::handle object, const py::object& stream) {
  const py::object method = object.attr("__dlpack__");
  try {
    return method("stream"_a = stream,
                  "max_version"_a = py::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return stream.is_none() ? method() : method("stream"_a = stream);
}

template <class Managed>
py::capsule export_as(const Tensor& source, std::uint64_t flags) {
  struct Export {
    Tensor tensor;
    Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  };
  auto* held = new Export{source};
  const Tensor& tensor = held->tensor;
  const auto [type, index] = dlpack_device({tensor});
  held->managed.dl_tensor = {
      .data = tensor.data(),
      .device = {static_cast<DLDeviceType>(type), index},
      .ndim = static_cast<std::int32_t>(tensor.shape().size()),
      .dtype = {tensor.dtype().code, tensor.dtype().bits, tensor.dtype().lanes},
      .shape = const_cast<std::int64_t*>(tensor.shape().data()),
      .strides = const_cast<std::int64_t*>(tensor.strides().data()),
      .byte_offset = 0,
  };
  held->managed.manager_ctx = held;
  held->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    held->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    held->managed.flags = flags;
  }
  return make_capsule(&held->managed);
}

}  // namespace

TensorView Importer::whole(py::handle object, const Label& label, Use use, bool lasting) {
  const TensorView view = borrow(object, label, use, lasting);
  const py::handle storage_of = kind_of(object).untyped_storage;
  if (!storage_of || view.data == nullptr || view.size() == 0) return view;
  const auto size = storage_of(object).attr("nbytes")().cast<std::int64_t>();
  const Extent extent = extent_of(view);
  const auto needed = object.attr("storage_offset")().cast<std::int64_t>() * view.dtype.bytes() +
                      static_cast<std::int64_t>(extent.end - extent.begin);
  if (size >= needed) return view;
  throw ValueError(cat(subject(label), " has a storage of ", size, " bytes, expected ", needed,
                       "; it has been resized"));
}

TensorHandle Importer::own(py::handle object, const Label& label, Use use) {
  const TensorView view = whole(object, label, use, true);
  if (kind_of(object).ours) return object.cast<TensorHandle>();
  return {Tensor(view, share(temporaries_[temporaries_.size() - 1])), producer_};
}

bool Importer::negated(py::handle object) {
  const py::handle is_neg = kind_of(object).is_neg;
  if (!is_neg) return false;
  const auto answer =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg.ptr(), object.ptr()));
  if (!answer) throw py::error_already_set();
  return answer.ptr() == Py_True;
}

bool Importer::conjugated(py::handle object) {
  return py::hasattr(object, "is_conj") && object.attr("is_conj")().ptr() == Py_True;
}

Stream Importer::stream() const {
  const Stream stream = streams_.settle();
  for (const Tensor& tensor : ours_) tensor.order_before(stream);
  return stream;
}

py::object Importer::in_use(Device device) const {
  const Stream stream = streams_.chosen();
  if (streams_.orders_reuse() || is_capturing(device, stream)) return py::none();
  return py::make_tuple(py::cpp_function(stream_waiter(device, stream), Waits()), temporaries_);
}

const Importer::Kind& Importer::kind_of(py::handle object) {
  for (const Kind& kind : kinds_) {
    if (kind.type == Py_TYPE(object.ptr())) return kind;
  }
  const py::handle type = py::type::handle_of(object);
  const DLPackExchangeAPI* api = exchange_api_of(type);
  return kinds_.emplace_back(Kind{Py_TYPE(object.ptr()),
                                  {api, api == nullptr && is_cupy(object)},
                                  py::isinstance<TensorHandle>(object),
                                  py::getattr(type, "is_neg", py::object()),
                                  py::getattr(type, "untyped_storage", py::object())});
}

TensorView Importer::borrow(py::handle object, const Label& label, Use use, bool lasting) {
  const Kind& kind = kind_of(object);
  producer_ = kind.producer;
  if (kind.ours) {
    const auto& handle = object.cast<const TensorHandle&>();
    producer_ = handle.producer;
    streams_.consult(producer_, handle.tensor.device());
    if (handle.tensor.device().is_cuda() && !producer_.known())
      streams_.offer(handle.tensor.device());
    ours_.push_back(handle.tensor);
    return handle.tensor.view();
  }
  try {
    const auto resolve = [&](const char* how, const char* method) {
      if (use == Use::kWrite)
        throw ValueError(subject(label) + " is a lazily " + how + " view, expected a plain tensor");
      temporaries_.append(object.attr(method)());
      object = temporaries_[temporaries_.size() - 1].ptr();
    };
    if (use != Use::kPeek && negated(object)) resolve("negated", "resolve_neg");
    if (producer_.api == nullptr) return without_freed_memory(from_protocol(object, label), object);
    const TensorView view = without_freed_memory(from_exchange(object, label, lasting), object);
    if (view.dtype.code == kDLComplex && use != Use::kPeek && conjugated(object)) {
      resolve("conjugated", "resolve_conj");
    } else if (use == Use::kRead && is_misaligned(view) && py::hasattr(object, "clone")) {
      resolve("misaligned", "clone");  // As a memory-mapped file may leave it.
    } else {
      return view;
    }
    return from_exchange(object, label, lasting);
  } catch (py::error_already_set& error) {
    const std::string layout = py::str(py::getattr(object, "layout", py::none()));
    const bool sparse = layout.find("sparse") != std::string::npos;
    raise_type_error(subject(label) + (sparse ? " is sparse, expected a dense tensor"
                                              : " cannot be exported by DLPack"),
                     error);
  }
}

TensorView Importer::from_exchange(py::handle object, const Label& label, bool lasting) {
  const DLPackExchangeAPI& api = *producer_.api;
  TensorView view;
  if (!lasting && api.dltensor_from_py_object_no_sync != nullptr) {
    DLTensor tensor;
    if (api.dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0)
      throw py::error_already_set();
    view = describe(tensor, 0, label);
  } else {
    // A torch Parameter can be pointed at other memory, and would then let go of this.
    const py::object source = py::hasattr(object, "detach")
                                  ? object.attr("detach")()
                                  : py::reinterpret_borrow<py::object>(object);
    DLManagedTensorVersioned* managed = nullptr;
    if (api.managed_tensor_from_py_object_no_sync(source.ptr(), &managed) != 0)
      throw py::error_already_set();
    temporaries_.append(make_capsule(managed));
    view = describe(managed->dl_tensor, managed->flags, label);
  }
  streams_.consult(producer_, view.device);
  return view;
}

TensorView Importer::from_protocol(py::handle object, const Label& label) {
  if (!py::hasattr(object, "__dlpack__") || !py::hasattr(object, "__dlpack_device__")) {
    throw TypeError(subject(label) + " is " + shown(object) +
                    ", expected a tensor that speaks DLPack");
  }
  const py::tuple where = object.attr("__dlpack_device__")();
  const std::optional<Device> device = device_of(py::int_(where[0]), py::int_(where[1]));
  py::object stream = py::none();
  if (device && device->is_cuda()) {
    streams_.consult(producer_, *device);
    // DLPack forbids 0, and takes 1 for the default stream. -1 leaves the ordering to us.
    const auto offered = [&] {
      return reinterpret_cast<std::intptr_t>(streams_.offer(*device).handle);
    };
    stream = py::int_(producer_.known() ? -1 : std::max<std::intptr_t>(offered(), 1));
  }
  const py::object capsule = ask_for_capsule(object, stream);
  if (const auto* managed =
          consume<DLManagedTensorVersioned>(capsule, "used_dltensor_versioned", temporaries_)) {
    if (managed->version.major == DLPACK_MAJOR_VERSION)
      return describe(managed->dl_tensor, managed->flags, label);
  } else if (const auto* legacy =
                 consume<DLManagedTensor>(capsule, "used_dltensor", temporaries_)) {
    return describe(legacy->dl_tensor, 0, label);
  }
  throw TypeError(subject(label) + " exported " + shown(capsule) +
                  ", expected an unused capsule of DLPack 0.x or 1.x");
}

TensorView Importer::describe(const DLTensor& tensor, std::uint64_t flags,
                              const Label& label) const {
  const std::optional<Device> device =
      device_of(tensor.device.device_type, tensor.device.device_id);
  if (!device) {
    throw ValueError(cat(subject(label), " is on a device of DLPack type ",
                         +tensor.device.device_type, ", expected the CPU or CUDA"));
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  // CuPy divides a negative stride in bytes as if it were unsigned.
  const std::int64_t bytes = std::max(tensor.dtype.bits / 8, 1);
  for (std::size_t axis = 0; producer_.cupy && tensor.strides != nullptr && axis < rank; ++axis) {
    tensor.strides[axis] =
        static_cast<std::int64_t>(static_cast<std::uint64_t>(tensor.strides[axis]) * bytes) / bytes;
  }
  return {
      .data =
          tensor.data != nullptr ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr,
      .dtype = {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes},
      .device = *device,
      .shape = {tensor.shape, rank},
      .strides = {tensor.strides, tensor.strides != nullptr ? rank : 0},
      // What is written to a copy would never reach the user.
      .read_only = (flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) != 0};
}

const DLPackExchangeAPI* exchange_api_of(py::handle type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

Stream exchange_stream(const DLPackExchangeAPI& api, Device device) {
  void* stream = nullptr;
  if (api.current_work_stream(kDLCUDA, device.index, &stream) != 0) throw py::error_already_set();
  return stream_at(reinterpret_cast<std::uintptr_t>(stream));
}

std::pair<int, int> dlpack_device(const TensorHandle& self) {
  const Device device = self.tensor.device();
  return {device.is_cuda() ? kDLCUDA : kDLCPU, device.index};
}

py::object export_dlpack(const TensorHandle& self, std::optional<std::intptr_t> stream,
                         std::optional<std::pair<int, int>> max_version,
                         std::optional<std::pair<int, int>> dl_device, std::optional<bool> copy) {
  Tensor tensor = self.tensor;
  const std::optional<Device> device =
      dl_device ? device_of(dl_device->first, dl_device->second) : tensor.device();
  const bool copied = copy == true || device != tensor.device();
  if (!device || (copied && copy == false))
    throw py::buffer_error("the tensor cannot be exported to that device");

  if (tensor.device().is_cuda() && (stream != -1 || copied)) {
    const bool own_stream = stream && stream != -1 && device == tensor.device();
    StreamChoice streams("__dlpack__", py::int_(own_stream ? *stream : 0));
    streams.consult(self.producer, tensor.device());
    const Stream consumer = streams.settle();
    if (copied && own_stream) order_streams(tensor.device(), consumer, {});
    tensor.order_before(consumer);
  }
  if (!tensor.device().is_cuda()) without_gil([&] { tensor.order_before({}); });
  if (copied) {
    tensor = without_gil([&] { return Tensor::zeros(tensor.shape(), tensor.dtype(), *device); });
    without_gil([&] { tensor.copy_from(self.tensor); });
  }

  if (max_version && max_version->first >= DLPACK_MAJOR_VERSION) {
    return export_as<DLManagedTensorVersioned>(
        tensor, (tensor.read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                    (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0));
  }
  if (tensor.read_only()) throw py::buffer_error("a read-only tensor needs DLPack 1.0 or later");
  return export_as<DLManagedTensor>(tensor, 0);
}

}  // namespace shardstep::python
