// The ledger of watched calls. `ledger.py` and `call.py` are the reference.
#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>
#include <map>

#include "marks.h"
#include "stack.h"

namespace saferepr {

// What the native side needs of an `Operator` of `_watch/operators/table.py`.
struct Operator {
  explicit Operator(const py::object& source)
      : python(source),
        checked(source.attr("checked").cast<decltype(checked)>()),
        first_tensor(source.attr("first_tensor").cast<size_t>()),
        takes_masks(source.attr("takes_masks").cast<bool>()),
        takes_enums(source.attr("takes_enums").cast<bool>()),
        has_autocast(source.attr("has_autocast").cast<bool>()) {}

  py::handle python;  // The table keeps it alive.
  std::vector<size_t> checked;
  size_t first_tensor;
  bool takes_masks, takes_enums, has_autocast;
};

using Tensors = c10::SmallVector<at::Tensor, 2>;

struct Launch {
  const Operator& op;
  c10::ArrayRef<c10::IValue> arguments;
  Tensors checked;
  c10::Device device;
  std::optional<at::ScalarType> autocast;
};

struct Call {
  static constexpr int64_t kUnknown = -1;

  const Operator* op = nullptr;
  Notes notes;  // The arguments come first.
  size_t arguments = 0;
  NotedStack stack;
  bool grad = true, inference = false, backward = false;
  std::optional<at::ScalarType> autocast;
  uint64_t order = 0, opening_mark = 0;
  c10::SmallVector<Witness, 2> witnesses;
  std::atomic<int64_t> started = kUnknown, ended = kUnknown;
};

// A lane, with the last call that the device has left and all that came after it.
struct Page {
  Page(const py::object& source, c10::DeviceIndex device)
      : python(source),
        lane(*reinterpret_cast<const LaneAddresses*>(source.attr("address").cast<uintptr_t>())),
        device(device) {}

  // The number of allocations so far. Call it without the GIL, since it takes the allocator's lock.
  int64_t prepare_rescue() {
    const auto stats = c10::getDeviceAllocator(at::kCUDA)->getDeviceStats(device);
    const int64_t changes =
        *lane.at.earlier_segment_changes + stats.num_device_alloc + stats.num_device_free;
    if (changes != exported_changes) {
      const py::gil_scoped_acquire gil;
      if (python.attr("prepare_rescue")().cast<bool>()) exported_changes = changes;
    }
    return *lane.at.earlier_allocations + stats.allocation[0].allocated;
  }

  void forget_what_is_passed() {
    while (calls.size() > 1 && lane.reached() > calls[1]->opening_mark) {
      // Freeing a note can let another thread in, which must find the list whole.
      const std::shared_ptr<Call> passed = std::move(calls.front());
      calls.pop_front();
    }
  }

  py::object python;
  Lane lane;
  c10::DeviceIndex device;
  int64_t exported_changes = -1;
  std::deque<std::shared_ptr<Call>> calls;
};

// The GIL guards it.
class Ledger {
 public:
  explicit Ledger(const py::object& python)
      : python_(python),
        noter_(python),
        stacks_(python, noter_),
        order_(*reinterpret_cast<uint64_t*>(python.attr("order_address").cast<uintptr_t>())) {}

  void keep_on_record(const char* failure) const { python_.attr("failed")(failure); }

  // The page of this thread and its current stream. Null leaves the call to Python.
  Page* page_for(c10::Device device) {
    const c10::StreamId stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).id();
    const std::tuple key(device.index(), stream, PyThread_get_thread_ident());
    if (const auto known = pages_.find(key); known != pages_.end()) return &known->second;
    const py::object made = python_.attr("lane_on")(device);
    return made.is_none() ? nullptr : &pages_.try_emplace(key, made, device.index()).first->second;
  }

  // Enters a call in the ledger. Null stands for one that gets no marks.
  Call* open(const Launch& launch, Page& page) {
    page.forget_what_is_passed();
    if (page.calls.size() >= kMostWaiting || page.lane.is_capturing()) return nullptr;
    std::shared_ptr<Call> call = note(launch);
    // Backward repeats the checks of forward, so its operands are rarely worth a copy.
    if (!call->backward) claim_witnesses(launch, page.lane, *call);
    call->order = ++order_;
    call->opening_mark = *page.lane.at.issued + 1;
    if (!call->stack.frames.empty() && places_.size() < kMostPlaces) {
      const NotedFrame& innermost = call->stack.frames.front();
      places_.try_emplace({innermost.plan->code.ptr(), innermost.offset}, innermost.plan->code);
    }
    return page.calls.emplace_back(std::move(call)).get();
  }

  py::list calls() {
    std::vector<std::pair<const Page*, std::shared_ptr<Call>>> kept;
    for (auto& [key, page] : pages_) {
      page.forget_what_is_passed();
      for (const auto& call : page.calls) kept.emplace_back(&page, call);
    }
    py::list recalled;
    for (const auto& [page, call] : kept) recalled.append(recall(*call, *page));
    return recalled;
  }

  py::list places() const {
    py::list found;
    for (const auto& [place, code] : places_) found.append(py::make_tuple(code, place.second));
    return found;
  }

 private:
  // A device's queue holds about a thousand launches, so more pile up only if marks never land.
  static constexpr size_t kMostWaiting = 4096, kMostPlaces = 20000, kFading = 64;

  std::shared_ptr<Call> note(const Launch& launch) {
    auto call = std::make_shared<Call>();
    call->op = &launch.op;
    call->arguments = launch.arguments.size();
    call->backward = torch::autograd::get_current_graph_task_id() >= 0;
    call->notes.reserve(usual_notes_);
    for (const c10::IValue& argument : launch.arguments) note_argument(argument, call->notes);
    const py::handle caller = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    call->stack = stacks_.note(caller, call->backward, call->notes);
    usual_notes_ = std::max(call->notes.size(), usual_notes_ - (usual_notes_ / kFading));
    if (caller || !call->backward) {
      call->grad = c10::GradMode::is_enabled();
      call->inference = c10::InferenceMode::is_enabled();
      call->autocast = launch.autocast;
    }
    return call;
  }

  static void note_argument(const c10::IValue& value, Notes& notes) {
    if (value.isTensor() && value.toTensor().defined()) {
      notes.emplace_back(std::in_place_type<TensorNote>, value.toTensor());
    } else if (value.isList()) {
      const py::weakref list(py::handle(reinterpret_cast<PyObject*>(&PyList_Type)));
      notes.emplace_back(ContainerNote{list, value.toListRef().size(), false});
      for (const c10::IValue& item : value.toListRef()) note_argument(item, notes);
    } else {
      notes.emplace_back(as_python(value));
    }
  }

  static py::object as_python(const c10::IValue& value) {
    if (value.isBool()) return py::bool_(value.toBool());
    if (value.isInt()) return py::int_(value.toInt());
    if (value.isDouble()) return py::float_(value.toDouble());
    if (value.isString()) return py::str(value.toStringRef());
    return py::none();
  }

  void claim_witnesses(const Launch& launch, const Lane& lane, Call& call) {
    for (const at::Tensor& operand : launch.checked) {
      const size_t span =
          at::detail::computeStorageNbytes(operand.sizes(), operand.strides(), operand.itemsize());
      if (span == 0 || span > lane.at.witness_limit) continue;
      if (const auto offset = arenas_[launch.device.index()].claim(span, lane)) {
        call.witnesses.push_back(
            {reinterpret_cast<uintptr_t>(operand.const_data_ptr()), span, *offset});
      }
    }
  }

  py::object recall(const Call& call, const Page& page) const {
    const auto moment = [](int64_t count) {
      return count == Call::kUnknown ? std::nullopt : std::optional(count);
    };
    auto first = call.notes.cbegin();
    const py::object noted = python_.attr("call")(
        page.python.attr("device"), stacks_.recall(call.stack, call.notes),
        python_.attr("modes")(call.grad, call.inference, call.autocast), call.backward,
        call.op->python, noter_.recall(first, call.arguments), py::dict());
    py::list witnesses;
    for (const auto& [address, size, offset] : call.witnesses) {
      witnesses.append(page.python.attr("witness")(address, size, offset));
    }
    const py::object lane = page.python.attr("lane");
    return python_.attr("marked_call")(noted, call.order, lane, lane.attr("stream"),
                                       call.opening_mark, witnesses, moment(call.started),
                                       moment(call.ended));
  }

  py::object python_;
  Noter noter_;
  StackNoter stacks_;
  uint64_t& order_;
  size_t usual_notes_ = 0;  // With room for this many, a call's notes rarely have to move.
  std::map<std::tuple<c10::DeviceIndex, c10::StreamId, unsigned long>, Page> pages_;
  std::map<c10::DeviceIndex, Arena> arenas_;
  std::map<std::pair<PyObject*, int>, py::object> places_;
};

}  // namespace saferepr
