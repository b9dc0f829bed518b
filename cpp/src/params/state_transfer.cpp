#include <utility>

#include "base/checks.hpp"
#include "base/interval_copy.hpp"
#include "comm/handshake.hpp"
#include "params/param_table.hpp"
#include "shardstep/error.hpp"

namespace shardstep {
namespace {

// Where each rank's state of one tensor lies, and where it is to lie.
struct StateTransfer {
  std::vector<Interval> from;
  const Bounds* to;

  bool local() const {
    for (int rank = 0; rank < std::ssize(from); ++rank) {
      if (overlap(from[rank], interval_of(*to, rank)).size() != interval_of(*to, rank).size())
        return false;
    }
    return true;
  }

  bool tiles() const {
    std::int64_t end = 0;
    for (const Interval& each : from)
      end = each.size() == 0 ? end : each.start == end ? each.stop : -1;
    return end == to->back();
  }

  Tensor carry(const Tensor& given, const Communicator& comm, const Memory& memory, Device device,
               Stream stream) const {
    const Interval had = from[comm.rank()];
    const Interval wanted = interval_of(*to, comm.rank());
    const Tensor source = given.to(device, given.dtype(), stream);
    const auto room_for = [&](Interval elements) {
      const std::int64_t bytes = std::max<std::int64_t>(elements.size() * given.dtype().bytes(), 1);
      const Buffer buffer = memory.allocate(device, bytes, stream);
      return Tensor({buffer.get(), given.dtype(), device, Shape{elements.size()}}, buffer);
    };
    const auto copy_of = [&](Interval elements) {
      Tensor copy = room_for(elements);
      copy_interval(copy, 0, source, {elements.start - had.start, elements.stop - had.start},
                    stream);
      return copy;
    };
    if (local()) return copy_of(wanted);

    std::vector<std::int64_t> sent;
    std::vector<std::int64_t> received;
    for (int rank = 0; rank < comm.world_size(); ++rank) {
      sent.push_back(overlap(had, interval_of(*to, rank)).size() * given.dtype().bytes());
      received.push_back(overlap(from[rank], wanted).size() * given.dtype().bytes());
    }
    const Tensor packed = copy_of(had);
    Tensor result = room_for(wanted);
    comm.all_to_all(flat_of("state", packed.view(), false), sent,
                    flat_of("state", result.view(), true), received, stream);
    backend_for(device).synchronize(stream);
    comm.check();
    return result;
  }
};

// Checks the state against the interval that it claims, and names it for the ranks to compare.
// Packed moments become codes, so that all of it has one value for each element.
Interval describe_state(std::string_view call, Param& param, Fields& fields, Stream stream) {
  const std::int64_t size = param.size();
  const auto [start, stop] = param.state_interval.value_or(std::pair{std::int64_t{0}, size});
  const State given =
      converted(call, param.name, std::exchange(param.state, {}), param.slots, stream);
  std::string keys;
  for (const StateSlot& slot : param.slots) {
    if (!given.contains(slot.key)) continue;
    auto& [key, tensor] = *param.state.emplace(slot.key, given.at(slot.key)).first;
    keys += cat(keys.empty() ? "" : ", ", to_string(tensor.dtype()), " ", quote(key));
    const std::string role = key + " of";
    const ErrorLabel label{call, role, &param.name};
    check_memory(label, tensor.view());
    if (slot.paired) tensor = as_codes(label, tensor, stream);
    if (slot.by_element() && (tensor.size() != stop - start || start < 0 || stop > size)) {
      throw ValueError(cat(label, " has ", tensor.size(), " elements, expected those from ", start,
                           " to ", stop, " of ", size));
    }
  }
  fields.emplace_back("the state of " + quote(param.name), keys.empty() ? "empty" : keys);
  return {start, stop};
}

}  // namespace

void transfer_state(std::string_view call, ParamTable& params, const Communicator& comm,
                    const Memory& memory, Stream stream) {
  const Handshake handshake(comm, call, stream);
  Fields fields;
  std::vector<Interval> own;
  handshake.attempt([&] {
    for (Param& param : params.trained())
      own.push_back(describe_state(call, param, fields, stream));
  });
  handshake.agree(fields);
  std::vector<std::vector<Interval>> all = handshake.gather(own);
  for (Param& param : params.trained()) {
    const StateTransfer transfer{std::move(all[param.row]), &param.bounds};
    if (!param.state.empty() && !transfer.local() && !transfer.tiles()) {
      throw ValueError(cat(call, ": the ranks' parts of the state of ", quote(param.name),
                           " do not tile it in rank order"));
    }
    // All is copied, even a step count, so that the old state's one allocation can go.
    for (const StateSlot& slot : param.slots) {
      if (!param.state.contains(slot.key)) continue;
      Tensor& tensor = param.state.at(slot.key);
      if (!slot.by_element()) {
        const Tensor old = std::exchange(tensor, Tensor::empty(tensor.shape(), tensor.dtype()));
        tensor.copy_from(old, stream);
      } else {
        tensor = transfer.carry(tensor, comm, memory, params.device(), stream);
        tensor = tensor.to(memory.home(params.device()), tensor.dtype(), stream);
        if (slot.paired) tensor = as_pairs(tensor);
      }
    }
  }
}

}  // namespace shardstep
